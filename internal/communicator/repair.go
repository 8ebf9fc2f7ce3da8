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

// repairing is a communicator's repair. It runs on a goroutine of its own, because the
// other ranks count on a rank that has voted, even if its caller has stopped waiting.
type repairing struct {
	mu    sync.Mutex    // is held for the whole of a call, and guards ended
	ended chan struct{} // nil unless a repair is running, or its result is still to be taken

	// The repair's goroutine owns these until it closes ended.
	attempts uint64
	child    *Communicator
	err      error
}

// Repair fails c, unless it has failed, and returns a communicator of the ranks that are still there.
// If ctx ends the repair goes on, and the next call waits for the same one.
func (c *Communicator) Repair(ctx context.Context, options CreateOptions) (*Communicator, error) {
	values, err := c.prepareChild(ctx, "Repair", options, nil)
	if err != nil {
		return nil, err
	}
	values.AssumeRepairable()
	c.releaseStreams() // even if this rank can take no part
	defer c.showRegrouping("Repair", nil)()
	r := &c.repairing
	if !r.mu.TryLock() {
		return nil, errors.Join(c.checkMayVote("Repair"), c.usageError("Repair", "another call of Repair is in progress"))
	}
	defer r.mu.Unlock()
	if err := c.checkMayVote("Repair"); err != nil {
		return nil, err
	}
	if r.ended == nil {
		c.fail(&failure.Notice{Cause: failure.Repairing, Rank: c.rank}) // so that ranks which wait in an operation come too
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

// take returns the result of a repair that has ended, and forgets it. The caller holds mu.
func (r *repairing) take() (*Communicator, error) {
	child := r.child
	r.ended, r.child = nil, nil
	return child, r.err
}

// discard waits for a repair whose communicator is closing, and closes a child that no one took.
func (r *repairing) discard() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ended == nil {
		return
	}
	<-r.ended
	if child, err := r.take(); err == nil {
		_ = child.Close() // it was never used
	}
}

// repair has the ranks agree on who is still there, and makes a child of
// those. It starts over whenever one of them fails meanwhile.
func (c *Communicator) repair(values *settings.Values) (*Communicator, error) {
	ctx, cancel := context.WithCancelCause(c.open)
	defer cancel(nil)
	go func() {
		if c.monitor.AwaitEviction(ctx) {
			cancel(monitor.ErrEvicted)
		}
	}()
	var accused member.Set
	for {
		c.repairing.attempts++
		attempt := c.repairing.attempts
		outcome, err := c.monitor.Decide(ctx, member.Repair, attempt, true, accused)
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		if err != nil {
			return nil, c.undecided("Repair", member.Repair, err)
		}
		cr := c.childOf(slices.Collect(outcome.Members.All()), "Repair", values, attempt)
		cr.conditions.Repair = attempt
		child, err := cr.attempt(ctx)
		if err == nil {
			return child, nil
		}
		if socket.OutOfDescriptors(err) {
			c.monitor.Leave() // so that the others go on without this rank
			return nil, c.errorContext("Repair").local(fmt.Errorf("%w: %w", failure.ErrEvicted, err))
		}
		// Two ranks that cannot reach each other both seem fine to the rest, so the next vote has to accuse one.
		accused = ""
		if abort, ok := errors.AsType[*bootstrap.AbortError](err); ok {
			if notice := cr.inParent(abort); notice.Cause == failure.Silent || notice.Cause == failure.Unreachable {
				accused = accused.With(notice.Rank)
			}
		} else if _, lost := errors.AsType[*lostRendezvousError](err); !lost {
			return nil, c.errorContext("Repair").local(err)
		}
	}
}
