// Package link keeps a rank's links to ranks on other hosts. A link is a transport.Conn that outlives its connections:
// when one breaks or falls silent, the two ends make another, tell each other how far they had got, and go on from there.
// To its user, a recovering link is merely a connection on which nothing moves. docs/faults.md has the states.
//
// A connection is a TCP socket, with or without a faster transport.Stream beside it. Moving to other rails, or from
// RDMA to TCP, is therefore the same recovery as any other, and needs no code of its own.
//
// The package imports tcp, socket, wire and the interfaces of package transport. It knows no particular Stream, and no fault.
//
// # Goroutines
//
// The link's user, usually the progress thread, moves the data. Other goroutines dial, accept, and run the watchdog, and all of
// them meet under the link's lock. Nothing blocks under that lock. Set.mu is taken before a link's lock, and watchdog.mu after it.
//
// # Invariants
//
//   - A pair of ranks has one link, whichever of them dials, and Config.Ready is called once for it.
//   - No frame is lost or taken twice, however many connections the link has had.
//   - An idle link costs no timer, goroutine or traffic. The watchdog has a link only while it is in use or without a connection.
package link
