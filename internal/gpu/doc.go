// Package gpu manages a process's GPUs: their memory, CUDA IPC, pinned host memory, and the commands that are queued on
// their streams. It knows CUDA only as a [Driver], which package cuda implements. It knows nothing of communicators or
// collectives, and must not import the engine or the planner. Package exec runs operations on top of it.
//
// # The driver's lock
//
// One property of CUDA shapes this package. A synchronous copy, a free and the first launch of a kernel each take a
// process-wide lock in the driver, and hold it while they wait for streams. The application may make such a call at any
// time. If one of those streams is waiting for a peer, then every launch and allocation in the process blocks until the
// peer arrives, and the peer may itself be waiting for that launch. Three rules prevent this deadlock:
//
//  1. All the commands that an operation needs on a caller's stream are queued at once, by the caller, as a
//     [Worker] or a [Lockstep] launch. After that the host only reads and writes words of pinned memory, and maps peers' memory, which the
//     lock does not cover. A kernel reads what was unknown at its launch, such as peers' addresses, from pinned memory.
//  2. A device's own two streams never wait. The host does the waiting for them, with a host-driven [Worker].
//  3. This package frees and unmaps only while no stream can be waiting for a peer. [Device.BeginPeerWait] announces
//     such a wait, and [Device.Defer] postpones a free until there is none. Nothing announces the launch of a graph,
//     so a free may still wait for a replay. It therefore holds no lock that a progress thread needs.
//
// # Goroutines
//
// A [Device] is safe for concurrent use. A progress thread must never block in the driver behind a waiting stream, so it
// asks [Device.Err], which reads a variable, and not [Device.Check].
//
// The package keeps no goroutine. Deferred frees, and the polling for events that CUDA does not report, run in cleanup
// passes on one timer for each device, which is set only while there is something to free or to watch.
package gpu
