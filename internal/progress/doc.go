// Package progress decides which goroutine does a rank's communication work, how other goroutines reach it, and how
// it waits when there is nothing to do. It knows nothing of the work itself. It imports only sys and transport.
//
// The progress thread is the one goroutine that may touch the work's state. Other goroutines post a [Command] to its
// [Mailbox]. There are two ways to be one:
//
//   - A [Thread] is a role that passes between goroutines with the progress lock. A caller that is about to wait
//     takes the role itself, and a background goroutine takes it when there is work and no caller. The engine uses this.
//   - A goroutine that never gives up the role needs only a Mailbox, a [Pacer] and [Sleep]. One-sided transfers use these.
//
// While nobody drives a Thread, its [Sweeper] sees to it that the sockets are still read.
//
// Three invariants keep a wake-up from being lost:
//
//  1. A waker makes its work visible and then rings the doorbell. A sleeper arms the doorbell and then looks for
//     work once more. So at least one of them sees the other.
//  2. A poster leaves its command and then wakes the background goroutine, which gives up if the progress lock is
//     taken. A holder unlocks and then looks at the mailbox once more. So at least one of them sees the command.
//  3. No doorbell is rung after its mailbox has been sealed, so its owner may then release it.
//
// Time, locks, goroutines and pauses all come from a [System]. The tests pass a seeded simulator in its place, which
// switches goroutines at each of those steps and demands that no wait ends only by its timeout.
package progress
