// Package engine runs one rank's operations: it keeps them in order, steps through the plans of collectives, moves
// messages, and stops when the communicator fails. It names no collective, no algorithm and no concrete transport.
// Below it are p2p, which matches messages, and progress, which waits.
//
// An [Engine] joins five parts. Each holds its own state, and knows only parts that are listed after it.
//
//	collectives   the queue of collectives, which run one at a time, and their fast path   collectives.go, fastpath.go
//	messages      the order of Sends and Recvs, and their fast path                        messages.go, fastmessages.go
//	interpreter   the plans, and the steps of the running one                              interpreter.go, plans.go
//	requests      the requests in progress, their contexts, and the flight recorder        requests.go, contexts.go
//	health        whether the communicator has failed, or is suspected to have             health.go
//
// The interpreter's special cases are in oneshot.go, zerocopy.go and quantized.go.
// Operations enter in submit.go and repeat.go. work.go has one pass over them, review.go looks for waits that are in vain, and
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
//   - Once a request has ended, in any way, the engine does not touch its buffers, and no peer's read of them counts.
//   - Failure is final. After a suspicion or a failure, no link and no buffer is touched.
package engine
