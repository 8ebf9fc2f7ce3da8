// Package exec runs a communicator's operations on device memory. It joins the engine, which orders, matches and
// fails operations, to package gpu, which owns the streams and the memory. The plans come from package algo, like those
// for host memory. Read package gpu's rules on the driver's lock first. Only the communicator imports this package.
//
// # Programs
//
// The operations of one call are a batch (batch.go). Each gets an [engine.Program], so it is ordered, checked for
// mismatches and failed like any other operation. The programs give their tasks to the batch's [gpu.Worker].
//
//   - A collective (collective.go) has the engine run its device plan. The engine does the Sends and Recvs, on the
//     rank's ring. The program waits for the other ranks of the host (ticks.go) and gives the GPU each tick's tasks (tasks.go).
//     With GPUDirect the ring only stands for device memory (mirror.go).
//     Ranks that all share one GPU leave the tasks to one of them (mapped.go), unless the call rounds to blocks or has error feedback.
//   - A message within a host (message.go) is copied by the receiver's GPU, from the sender's buffer or through its window.
//   - Any other message (staged.go) goes through the ring, and to its peer is a message on host memory like any other.
//
// On one host, a call that has only collectives takes a fast path (lockstep.go). One kernel runs each plan and does its
// own waiting, and the program only watches. Peers cannot tell, because it writes the same data and raises the same flags.
// A caller that wants no request need only launch that kernel (launched.go).
//
// A batch that a graph captures is kept, and gets new programs in each replay (graphs.go).
//
// # Goroutines
//
// The caller's goroutine builds the batch and does all allocation. In [Executor.Enqueue] it also queues all the
// commands, because a launch from any other thread deadlocks once the application makes a synchronous copy, a free or a
// first launch behind the waiting stream.
//
// The progress thread runs the programs, and ends the batches. For a batch on a caller's stream it only reads and writes
// pinned words, and maps peers' memory. For a batch from [Executor.Prepare] it also launches the kernels, and so may block
// in the driver. That is safe only while it has no caller's stream to serve, which a modeLock guarantees.
//
// The device's cleanup passes call the methods of [gpu.Client], on a timer's goroutine.
//
// # Invariants
//
//   - A rank has one window and one ring, whatever it has queued (memory.go). Of another GPU's memory it maps only windows.
//   - A batch's stream goes on only when its results are complete. A failure thus holds the stream by doing nothing, and an
//     abort releases it by a store. Neither calls the driver, which the application may have locked by waiting for that very stream.
//   - Once an operation has ended, no peer's kernel touches its buffers. A rank that fails sets the abort flag of every rank
//     on its host, and waits for the kernels that are running. That works even if the launching process is stopped.
//   - A communicator's collectives run on the GPU one at a time, in the engine's order, whatever streams they are on.
package exec
