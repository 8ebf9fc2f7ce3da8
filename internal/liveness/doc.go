// Package liveness keeps this process in contact with the other processes of its communicators. It sends the
// heartbeats, measures silence, and collects the evidence of a death. It does so once for each pair of processes,
// however many communicators the two share, so an idle communicator costs no timer and no traffic.
//
// # Parts
//
//   - An [Endpoint] is one rank of one communicator. Package monitor is its only user.
//   - A peer is another process. It has the timer, the control connection and the lifelines.
//   - A channel joins an Endpoint to one other rank. It carries the monitors' messages on the control connection.
//   - A lifeline is a connection whose orderly end shows that its owner's process has ended. Each of a pair owns one.
//
// The package only reports what it sees, as a [Status]. What follows from that, such as a death, is for package member to say.
//
// # Invariants
//
//   - A channel carries messages only after the other end has proved the communicator's secret on that very
//     connection. So communicators with different secrets can share a connection. Word that a rank has closed needs no proof,
//     and counts only as a refusal.
//   - Heartbeats and messages share one stream, and a channel repeats its latest message on each new connection.
//     So while heartbeats arrive, no message is lost for good.
//   - A lifeline is reported as gone only after it has been revoked or reset, and its end is reported only if no revocation came before it.
//
// # Goroutines
//
// One lock guards all state in the package. Each control connection has a reader and a writer, each lifeline has
// a reader, and each peer has a timer. Only these call a [Handler], and never under the lock. So a Handler may take
// a lock of its own, and an Endpoint's methods may be called under that lock.
package liveness

import "sync"

// mu guards every field in this package that changes.
var mu sync.Mutex
