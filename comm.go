package tutti

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// Comm is one rank's end of a communicator. It is safe for concurrent use:
// collectives match in the order issued, and messages by peer and tag.
//
// An operation that fails, or whose context ends, fails the communicator on
// every rank, for good. It may have completed on some of them.
type Comm struct {
	rank, size int
	node       *node
	engine     *engine.Engine
	previous   []int

	agreeing  agreeing
	repairing repairing
	offers    offers
	shrinks   sync.Map    // a *shrinkQueue for each list of members
	inDoubt   atomic.Bool // the others may have a child that this rank gave up on

	open     context.Context // ends when Close begins
	shut     context.CancelFunc
	closing  sync.Once
	reported atomic.Bool // a call has returned the failure
}

// Rank returns this rank's number, from 0.
func (c *Comm) Rank() int { return c.rank }

// Size returns the number of ranks.
func (c *Comm) Size() int { return c.size }

// PreviousRanks returns, for each rank, the one that it had in the communicator
// that this one was made from, or -1 if it had none.
func (c *Comm) PreviousRanks() []int {
	return append(slices.Clone(c.previous), slices.Repeat([]int{-1}, c.size-len(c.previous))...)
}

// Do runs operations, and returns when all have ended. Its messages progress
// together, and alongside its collectives, which run in the order given. So
// collectives may share buffers, but a message may share only one that is just read.
//
// If any argument is bad, nothing is run and the communicator stays usable.
func (c *Comm) Do(ctx context.Context, given ...Op) error {
	ops := descriptors(given)
	if n := len(ops); (n == 1 || n == 2) && ops[0].Kind.PointToPoint() && ctx != nil {
		if ops = c.pass(ctx, ops, true); ops == nil {
			return nil
		}
	} else if n == 1 && ctx != nil {
		op := &ops[0]
		if count, may := mayExchange(op, c.size); may {
			made := exchanged(op, count)
			switch ran, outcome := c.engine.Exchange(ctx, &made, op.Dst.Data, op.Src.Data); {
			case outcome != nil:
				return c.result(outcome)
			case ran:
				return nil
			}
		}
	}
	request := c.engine.Borrow()
	err := c.fill(ctx, request, ops)
	if err == nil && onDevice(ops) {
		err = c.prepareForGPU(ctx, request, ops)
	}
	if err == nil {
		c.engine.Do(ctx, request)
		err = c.result(&request.Outcome)
	}
	c.engine.Return(request)
	return err
}

// Start is [Comm.Do] in the background. ctx governs the operations. Their
// buffers must be left alone until the request is done.
func (c *Comm) Start(ctx context.Context, given ...Op) *Request {
	ops := descriptors(given)
	r := &Request{comm: c, ctx: ctx, inner: engine.NewRequest()}
	if r.invalid = c.fill(ctx, r.inner, ops); r.invalid == nil {
		r.inner.Detach()
		r.inner.OnEnd = operation.MannerOf(ctx).OnEnd
		r.invalid = c.start(ctx, r.inner, ops)
	}
	if r.invalid != nil {
		r.inner.Refuse()
	}
	return r
}

// Check returns the error with which [Comm.Do] would refuse operations for their arguments, and runs nothing.
func (c *Comm) Check(given ...Op) error {
	ops := descriptors(given)
	request := c.engine.Borrow()
	defer c.engine.Return(request)
	if err := c.fill(context.Background(), request, ops); err != nil || !onDevice(ops) {
		return err
	}
	_, _, err := c.deviceBuffers(ops)
	return refusedByGPU(err)
}

func (c *Comm) fill(ctx context.Context, request *engine.Request, ops []operation.Op) error {
	if ctx == nil {
		return invalid("Do or Start", errNilContext)
	}
	for i := range ops {
		op, checked := &ops[i], request.Add()
		if err := op.Check(c.rank, c.size, &checked.Checked); err != nil {
			return invalid(op.Kind.String(), err)
		}
	}
	if len(ops) > 1 && !operation.Disjoint(ops, c.rank) && !operation.MannerOf(ctx).Overlap {
		return invalid("Do or Start", errors.New("a message shares a buffer with another operation, and one of them writes it"))
	}
	return nil
}

func (c *Comm) result(outcome *engine.Outcome) error {
	switch {
	case outcome.Refused:
		return c.refusal()
	case outcome.Failure == nil:
		return nil
	}
	c.reported.Store(true)
	c.node.leaveTrace()
	from := c.node.viewpoint().during(outcome.During)
	notice := *outcome.Failure
	// With one deadline on all ranks, which of them gave up first is of no interest.
	if gaveUp := notice.Cause == failure.Cancelled || notice.Cause == failure.TimedOut; gaveUp && outcome.Ended != nil {
		if !outcome.Collective {
			notice.Absent = nil
		}
		if !outcome.Collective || notice.FromCollective || notice.Rank == c.rank {
			from.ended = outcome.Ended
			notice.Absent = slices.Compact(slices.Sorted(slices.Values(slices.Concat(notice.Absent, outcome.Peers))))
		}
	}
	return from.explain(&notice)
}

// refusal is the error of a call that comes after Close or Abort.
func (c *Comm) refusal() error {
	if n := c.engine.Failure(); n != nil && n.Cause == failure.Aborted && n.Rank == c.rank {
		return c.node.viewpoint().local(ErrAborted)
	}
	return c.node.viewpoint().local(ErrClosed)
}

// Err returns why the communicator failed, else [ErrClosed] if it is closed, else nil.
func (c *Comm) Err() error {
	if notice := c.engine.Failure(); notice != nil {
		c.reported.Store(true)
		c.node.leaveTrace()
		return c.node.viewpoint().explain(notice)
	}
	if c.open.Err() != nil {
		return c.refusal()
	}
	return nil
}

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
func (c *Comm) Close() (err error) {
	c.closing.Do(func() {
		before := c.engine.Failure()
		c.node.leaveTrace()
		c.shut()
		c.offers.withdrawAll()
		c.repairing.discard()
		heldStreams := c.node.close()
		if notice := c.lossAtClose(before, heldStreams); notice != nil {
			from := c.node.viewpoint()
			from.op = "Close"
			err = from.explain(notice)
		}
	})
	return err
}

// lossAtClose returns what Close must report, or nil. before is the failure that the communicator had when Close began.
func (c *Comm) lossAtClose(before *failure.Notice, heldStreams bool) *failure.Notice {
	notice := c.engine.Failure()
	if notice == nil {
		notice = c.node.monitor.Failure()
		if notice == nil || notice.Cause != failure.Mismatched {
			return c.engine.Cancelled()
		}
		c.engine.Fail(notice)
	}
	cutShort := before == nil && (notice.Cause == failure.Silent || notice.Cause == failure.Closed && notice.Rank == c.rank && notice.Detail != "")
	if cutShort || heldStreams || notice.Cause == failure.Mismatched && !c.reported.Load() {
		return notice
	}
	return c.engine.Cancelled()
}

// Abort is [Comm.Revoke] and then [Comm.Close]. When it returns, this rank's
// operations have ended, with [ErrAborted] if they were unfinished.
// It may be called at any time, from any goroutine, and again.
func (c *Comm) Abort() {
	c.abort(&failure.Notice{Cause: failure.Aborted, Rank: c.rank})
	_ = c.Close() // the caller has no more use for its errors
}

// Revoke fails the communicator on every rank, unless it has failed, and lets go of the CUDA streams
// that this rank's failed operations hold. The communicator stays open, for [Comm.Repair] and [Comm.Shrink].
// It does not wait, and may be called at any time, from any goroutine, and again.
func (c *Comm) Revoke() {
	c.abort(&failure.Notice{Cause: failure.Aborted, Rank: c.rank, Detail: "by Revoke"})
}

// abort is fail at the caller's own request, which shows that the caller will not use what the operations left.
func (c *Comm) abort(notice *failure.Notice) {
	c.releaseStreams()
	c.fail(notice)
}

func (c *Comm) releaseStreams() {
	if c.node.gpu != nil {
		c.node.gpu.ReleaseStreams()
	}
}

// fail fails the communicator on every rank, unless it has failed or closed.
func (c *Comm) fail(notice *failure.Notice) {
	c.node.monitor.Broadcast(notice)
	if c.node.life.Err() == nil {
		c.engine.Fail(notice)
	}
}

// catchUp has Err show a failure that is still on its way from the monitor. A call that ends because of one calls it first.
func (c *Comm) catchUp() {
	if notice := c.node.monitor.Failure(); notice != nil {
		c.fail(notice)
	}
}
