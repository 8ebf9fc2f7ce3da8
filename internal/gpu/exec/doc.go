// Package exec runs a communicator's operations on device memory. It joins the engine, which orders, matches and
// fails operations, to package gpu, which owns the streams and the memory. Read package gpu's rules on the driver's
// lock first. Only the communicator imports this package.
//
// # Programs
//
// Each operation becomes some commands in a [gpu.CommandList], and an [engine.Program] that keeps pace with them. The
// program has the engine run parts, which are operations on host memory that carry the call signature of the operation
// itself. An operation on device memory is therefore ordered, checked for mismatches and failed like any other.
// There are three kinds of program:
//
//   - A direct collective (collective.go) needs all ranks on one host, and able to map each other's memory. Its parts
//     are an AllGather of buffer descriptors and a Barrier. Between them, one kernel on each GPU moves the data.
//   - A direct message (message.go) needs that only of its two ranks. Its parts are a descriptor and an acknowledgement.
//     Between them, the receiver's kernel copies the data.
//   - Any other operation is staged (staged.go). Its one part is the same operation on pinned host buffers, which the
//     stream fills and empties chunk by chunk. This path knows an operation only by its buffer roles.
//
// # Goroutines
//
// The caller's goroutine builds the command list and does all allocation. In [Executor.Enqueue] it also queues the whole
// list, because a launch from any other thread deadlocks once the application makes a synchronous copy, a free or a
// first launch behind the waiting stream.
//
// The progress thread runs the programs, and ends the batches. For a list on a caller's stream it only reads and writes
// pinned words, and maps peers' memory. For a list from [Executor.Prepare] it also submits the commands, and so may block
// in the driver. That is safe only while it has no caller's stream to serve, which a modeLock guarantees.
//
// The device's cleanup passes call the methods of [gpu.Client], on a timer's goroutine.
//
// # Invariants
//
//   - No kernel waits for a peer. Only streams wait, and only for words that the host writes.
//   - Each operation's commands end in a wait for a signal that the host raises only on success. A failure thus holds the
//     stream by doing nothing, and an abort releases it by a store. Neither calls the driver, which the application may
//     have locked by waiting for that very stream.
//   - Once an operation has ended, no peer's kernel touches its buffers. A rank that fails sets the abort flag of every rank
//     on its host, and waits for the kernels that are running. That works even if the launching process is stopped.
//   - A communicator's calls reach their streams and the engine in the same order.
package exec
