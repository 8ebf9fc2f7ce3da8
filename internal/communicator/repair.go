package communicator

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
)

// repairing is a communicator's repair. It runs in the background, because the
// others count on a rank that has voted, even if its caller has stopped waiting.
type repairing struct {
	turn     sync.Mutex    // held during a call, and guards the rest
	ended    chan struct{} // nil unless a repair is running, or its result is still to be taken
	attempts uint64        // the rest is the background's until it has ended
	child    *Communicator
	err      error
}

// Repair returns a communicator of the ranks of c that are still there, in their
// order; see [Comm.PreviousRanks]. It waits for every rank to call it that has not
// died, closed or gone silent, and starts over if more do meanwhile. It fails c,
// if nothing has, so that ranks which wait in an operation come too. It lets go of this rank's held CUDA streams.
//
// It needs a majority as [Comm.Agree] does, so at most one side of a partition
// goes on. A rank that was left out gets [failure.ErrEvicted], and so does one that runs out of file descriptors.
//
// If ctx ends the repair goes on. Call Repair again to wait for it, or close c.
func (c *Communicator) Repair(ctx context.Context, options CreateOptions) (*Communicator, error) {
	values, err := c.prepare(ctx, "Repair", options, nil)
	if err != nil {
		return nil, err
	}
	values.AssumeRepairable()
	c.releaseStreams() // even if this rank can take no part
	defer c.regroup("Repair", nil)()
	r := &c.repairing
	if !r.turn.TryLock() {
		return nil, errors.Join(c.standing("Repair"), c.errorContext("Repair").local(fmt.Errorf("%w: another call of Repair is in progress", failure.ErrInvalidUsage)))
	}
	defer r.turn.Unlock()
	if err := c.standing("Repair"); err != nil {
		return nil, err
	}
	if r.ended == nil {
		c.fail(&failure.Notice{Cause: failure.Repairing, Rank: c.rank})
		ended := make(chan struct{})
		r.ended = ended
		go func() {
			defer close(ended)
			r.child, r.err = c.repair(values)
		}()
	}
	select {
	case <-r.ended:
		return r.take()
	case <-ctx.Done():
		return nil, c.undecided("Repair", member.Repair, ctx.Err())
	}
}

func (r *repairing) take() (*Communicator, error) {
	child := r.child
	r.ended, r.child = nil, nil
	return child, r.err
}

// discard waits for a repair whose communicator is closing, and closes a child that no one took.
func (r *repairing) discard() {
	r.turn.Lock()
	defer r.turn.Unlock()
	if r.ended != nil {
		<-r.ended
		if child, err := r.take(); err == nil {
			_ = child.Close() // it was never used
		}
	}
}

func (c *Communicator) repair(values *settings.Values) (*Communicator, error) {
	ctx, cancel := context.WithCancelCause(c.open)
	defer cancel(nil)
	go func() {
		if c.monitor.AwaitEviction(ctx) {
			cancel(monitor.ErrEvicted)
		}
	}()
	for accused := member.Set(""); ; {
		c.repairing.attempts++
		attempt := c.repairing.attempts
		outcome, err := c.monitor.Decide(ctx, member.Repair, attempt, true, accused)
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		if err != nil {
			return nil, c.undecided("Repair", member.Repair, err)
		}
		members := slices.Collect(outcome.Members.All())
		b := c.childOf(members, "Repair", values, attempt)
		b.reliance.Repair = attempt
		child, err := b.attempt(ctx)
		if err == nil {
			return child, nil
		}
		if socket.OutOfDescriptors(err) {
			c.monitor.Leave() // so that the others go on without this rank
			return nil, c.errorContext("Repair").local(fmt.Errorf("%w: %w", failure.ErrEvicted, err))
		}
		// Two ranks that cannot reach each other both seem fine to the rest, so one has to be named.
		accused = ""
		if refusal, ok := errors.AsType[*bootstrap.AbortError](err); ok {
			if notice := b.inParent(refusal); notice.Cause == failure.Silent || notice.Cause == failure.Unreachable {
				accused = accused.With(notice.Rank)
			}
		} else if _, lost := errors.AsType[*lostMeeting](err); !lost {
			return nil, c.errorContext("Repair").local(err)
		}
	}
}
