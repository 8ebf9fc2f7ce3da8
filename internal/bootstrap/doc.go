// Package bootstrap brings the ranks of a new communicator together. It gives each rank the
// peer table and its host's shared memory, and has no further part once the communicator exists.
//
// Each rank opens its process's port ([Listen]), describes itself ([Describe]), and sends that description to a
// rendezvous ([Register]). When all ranks have come, the rendezvous answers each with the same peer table. The ranks of each
// host then pass a shared memory segment among themselves ([SegmentExchange]). There are three ways to find the rendezvous:
//
//   - Init, Grow and Join have an [ID], whose maker runs the [Server].
//   - InitFromEnv has a [Backend], at which rank 0 runs the Server: a fixed host, a directory, or a local socket.
//   - Shrink, Split and Repair register in a tree of the child's own ranks ([ChildRendezvous]), so that no rank hears from all.
//
// A rendezvous decides once. Every rank that it answers gets the same peer table or the same reason for giving up, and
// a rank that gives up or dies before the decision ends the rendezvous for all. Getting the peer table does
// not mean that the communicator exists: the ranks agree on that afterwards, in package monitor.
//
// A Server has a goroutine for each connection, and one lock for its state. All else runs on the
// goroutine that makes the communicator. The package may import settings, topo, socket, package
// shm and what lies below them, but neither the engine nor the monitor.
package bootstrap
