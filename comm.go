package tutti

import (
	"context"

	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// Comm is one rank's end of a communicator. It is safe for concurrent use:
// collectives match in the order issued, and messages by peer and tag.
//
// An operation that fails, or whose context ends, fails the communicator on
// every rank, for good. It may have completed on some of them.
type Comm communicator.Communicator

func (c *Comm) runtime() *communicator.Communicator { return (*communicator.Communicator)(c) }

// Rank returns this rank's number, from 0.
func (c *Comm) Rank() int { return c.runtime().Rank() }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.runtime().Size() }

// PreviousRanks returns, for each rank, the one that it had in the communicator
// that this one was made from, or -1 if it had none.
func (c *Comm) PreviousRanks() []int { return c.runtime().PreviousRanks() }

// Do runs operations, and returns when all have ended. Its messages progress
// together, and alongside its collectives, which run in the order given. So
// collectives may share buffers, but a message may share only one that is just read.
//
// If any argument is bad, nothing is run and the communicator stays usable.
func (c *Comm) Do(ctx context.Context, ops ...Op) error {
	return public(c.runtime().Do(ctx, operation.Descriptors(ops)))
}

// Start is [Comm.Do] in the background. ctx governs the operations. Their
// buffers must be left alone until the request is done.
func (c *Comm) Start(ctx context.Context, ops ...Op) *Request {
	started, err := c.runtime().Submit(ctx, operation.Descriptors(ops), communicator.SubmitOptions{})
	return (*Request)(communicator.AsRequest(started, err))
}

// Check returns the error with which [Comm.Do] would refuse operations for their arguments, and runs nothing.
func (c *Comm) Check(ops ...Op) error { return c.runtime().Check(operation.Descriptors(ops)) }

// Err returns why the communicator failed, else [ErrClosed] if it is closed, else nil.
func (c *Comm) Err() error { return public(c.runtime().Err()) }

// Close leaves the communicator and frees all that it holds. It needs no call
// by a peer, and peers still finish the operations that this rank has finished.
// A rank that exits without it has died, as far as its peers can tell.
//
// Close waits up to 3 s for peers to acknowledge what was sent to them, and up to 10 s
// for data that has not reached a peer's host; a shorter silence limit shortens both. Operations
// in progress get the 3 s too, but fail once they have not moved for 0.5 s. Wait for those that matter first.
// That fails the communicator on every rank, unless they are all receives that no message has matched.
//
// It returns an error if it cut something short, if it let go of a CUDA stream that a failure held, or
// for a mismatch that no call has reported, as may happen to a rank that only sent. Later calls return nil.
func (c *Comm) Close() error { return public(c.runtime().Close()) }

// Abort is [Comm.Revoke] and then [Comm.Close]. When it returns, this rank's
// operations have ended, with [ErrAborted] if they were unfinished.
// It may be called at any time, from any goroutine, and again.
func (c *Comm) Abort() { c.runtime().Abort() }

// Revoke fails the communicator on every rank, unless it has failed, and lets go of the CUDA streams
// that this rank's failed operations hold. The communicator stays open, for [Comm.Repair] and [Comm.Shrink].
// It does not wait, and may be called at any time, from any goroutine, and again.
func (c *Comm) Revoke() { c.runtime().Revoke() }

// Request is the operations of one call of [Comm.Start]. It is safe for concurrent use.
type Request communicator.Request

// Done is closed when the operations have ended, and their buffers are free.
func (r *Request) Done() <-chan struct{} { return (*communicator.Request)(r).Done() }

// Wait returns the operations' result, as often as it is called. If ctx ends
// first it returns a [*WaitError] and the operations go on.
func (r *Request) Wait(ctx context.Context) error {
	return public((*communicator.Request)(r).Wait(ctx))
}
