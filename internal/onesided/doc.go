// Package onesided is the protocol behind package transfer: one-sided pushes and pulls between the registered
// regions of two agents. Package transfer documents the behaviour that users see. This package imports rma,
// progress, the transports and what lies below those. It uses no communicator and no engine.
//
// # Words
//
// A link joins two agents, and a [peer] is one end of it. A link is local, over a pair of rings in shared memory, or
// remote, over TCP or RDMA. Both are the transports that communicators use. The initiator of a transfer is the agent
// that starts it, and the other is its target. Either may be the source of the data, and the other is then the
// destination. A [flow] is one end of one transfer. A piece is a run of bytes with an offset in each of the two
// regions, and a chunk is the pieces that one frame or one read moves. A region may consist of several buffers, its
// segments. Their offsets have gaps between them, so no piece spans two.
//
// Data moves in one of two ways. Eager data is sent in frames. In a rendezvous the source sends only a descriptor of
// its memory, and the destination reads that through package rma. messages.go has the protocol.
//
// # Goroutines
//
// Each link has one goroutine, its progress thread, which owns the link's connection and its flows. Other goroutines
// post commands to its mailbox. A link is set up on the goroutine that called Link, and at the other end on one
// that the listening port starts. A remote link's lifeline has goroutines of its own, and so has a
// transfer while it waits for its conditions.
//
// The Agent's lock guards its tables of regions and peers, and a Region's lock guards its grants and its list of flows.
// The event queue's lock may be taken under the Agent's, and a mailbox's lock under a Region's.
//
// # Invariants
//
//   - Only a region's own agent writes it, on a progress thread or through a read that this thread has started and can
//     cancel. So even a push is read by its target, and never written by its source. If a peer's adapter could write,
//     taking back its key would break the queue pair for all other transfers.
//   - A progress thread never waits for another process. So a revocation is just a command to it, and returns
//     whether the peer is running, stopped or dead.
//   - A transfer's whole list is checked before a byte moves, so a refusal writes nothing. The initiator checks it against
//     the handle. The target checks the handle, and checks the list too unless the grant opens all that the handle describes.
//   - Data that was read in a rendezvous counts only once the source has confirmed that it held the region throughout.
//   - Starting, ending or revoking a transfer costs the same however many others are open.
package onesided
