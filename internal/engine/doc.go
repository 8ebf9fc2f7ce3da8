// Package engine runs one rank's operations: it keeps them in order, steps through the plans of collectives, moves
// messages, and stops when the communicator fails. It names no collective, no algorithm and no concrete transport.
// Below it are p2p, which matches messages, and progress, which waits.
//
// An [Engine] joins five parts. Each holds its own state, and knows only parts that are listed after it.
//
//	collectives   the queue of collectives, which run one at a time, and their plans   collectives.go, plans.go
//	messages      the order of Sends and Recvs, and their fast path                    messages.go
//	interpreter   the steps of the running plan, and the one-shot fast path            interpreter.go, oneshot.go
//	requests      the requests in progress, their contexts, and the flight recorder    requests.go, contexts.go
//	health        whether the communicator has failed, or is suspected to have         health.go
//
// Operations enter in submit.go. work.go has one pass over them, review.go looks for waits that are in vain, and
// close.go ends it all. Operations on device memory have programs (program.go), and graphs replay them (replays.go).
//
// The parts belong to the progress thread, which is whichever goroutine holds the progress lock. A blocking call that
// finds the lock free takes it, and does the work itself. Every other goroutine posts a command to the mailbox.
// Only the failure is read without the lock.
//
// The invariants:
//
//   - Collectives run in the order submitted, and so do messages that have the same direction, peer and tag.
//   - A fast path runs only when nothing else is in progress or in the mailbox, and peers cannot tell that it ran.
//   - Once a request has ended, in any way, neither the engine nor a peer touches its buffers.
//   - Failure is final. After a suspicion or a failure, no link and no buffer is touched.
package engine
