package elastic

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
)

// Step commits one step. It calls compute as often as it takes, each time with the
// present communicator, whose rank and size may differ from the last. Then it
// calls apply, once. compute must not change the state, keep or close the
// communicator, or leave operations pending.
//
// A member that finds itself evicted, as after a long pause, joins again and takes
// the group's state. So Steps may rise by more than one.
//
// Step fails if ctx ends, if compute fails for a reason of its own or through
// mismatched calls, if apply fails, with [ErrSuperseded], with [ErrJobOver] if the others
// have evicted this member and finished, or if this member cannot go on.
// It has then left the group, which may or may not commit the step without it.
func (g *Group) Step(ctx context.Context, compute func(context.Context, *tutti.Comm) error, apply func() error) error {
	if ctx == nil || compute == nil || apply == nil {
		return fmt.Errorf("elastic: Step: %w: the context or a function is nil", tutti.ErrInvalidArgument)
	}
	if g.err != nil {
		return g.err
	}
	g.inStep = true
	g.lastContext = ctx
	err := g.commit(ctx, compute, apply)
	g.inStep = false
	if err != nil {
		return g.fail("Step", err)
	}
	return nil
}

// commit repeats compute until the members agree that it has succeeded, and then applies the step.
func (g *Group) commit(ctx context.Context, compute func(context.Context, *tutti.Comm) error, apply func() error) error {
	for {
		committed, err := g.try(ctx, compute)
		if err != nil {
			return err
		}
		if committed {
			break
		}
		g.markBroken()
	}
	if err := apply(); err != nil {
		g.holds = noState // the state may be half changed
		return err
	}
	g.setSteps(g.steps + 1)
	return nil
}

func (g *Group) setSteps(steps uint64) {
	g.steps = steps
	if g.registration != nil {
		g.registration.splitBrain.ownSteps.Store(steps)
	}
}

// try computes the step once and votes on it. If it neither commits nor fails, the group needs a repair.
func (g *Group) try(ctx context.Context, compute func(context.Context, *tutti.Comm) error) (committed bool, err error) {
	if err := g.prepareStep(ctx); err != nil {
		return false, err
	}
	if err := compute(ctx, g.comm); err != nil || g.comm.Err() != nil {
		return false, g.unlessRepairable(ctx, err) // the others count this member's Repair as a vote against the step
	}
	committed, err = g.comm.Agree(ctx, true)
	if errors.Is(err, tutti.ErrEvicted) || err != nil && g.wasLate() {
		return false, nil // the repair that follows joins again
	}
	return committed, err
}

// unlessRepairable returns nil if a repair would cure the failure: a member was lost, or this one was evicted. A
// context that has ended, mismatched calls and compute's own errors would come back, so it returns those.
func (g *Group) unlessRepairable(ctx context.Context, err error) error {
	failure := g.comm.Err()
	lostMember := failure != nil || errors.Is(err, tutti.ErrEvicted)
	if ctx.Err() == nil && lostMember && !errors.Is(failure, tutti.ErrMismatch) {
		return nil
	}
	return cmp.Or(err, ctx.Err(), g.comm.Err())
}

// markBroken has the next ensureSynced repair the communicator.
func (g *Group) markBroken() {
	g.broken = true
	if g.stoppedAt.IsZero() {
		g.stoppedAt = time.Now()
	}
}

// prepareStep returns when the group is repaired, has admitted the newcomers that it has room for, and is large enough.
func (g *Group) prepareStep(ctx context.Context) error {
	var tooFewFor time.Duration
	for {
		if err := g.ensureSynced(ctx); err != nil {
			return err
		}
		p, err := g.poll(ctx, g.maxSize)
		if p.action == stopGroup {
			return fmt.Errorf("%w, which was founded while the rendezvous had lost this group's records, and is ahead of its %d steps",
				ErrSuperseded, g.steps)
		}
		if p.admissible > 0 {
			err = g.admit(ctx, p, g.maxSize)
		}
		switch {
		case err != nil && ctx.Err() != nil:
			return err
		case err != nil:
			g.settings.Log.Info("tutti: admitting newcomers failed", "error", err)
			g.markBroken()
		case p.admissible > 0: // the group has grown, and needs a state sync
		case p.action == pauseSteps:
			socket.Sleep(ctx, retryInterval) // the next poll fails if ctx has ended
		case g.comm.Size() >= g.minSize:
			return nil
		case g.hasTimedOut(tooFewFor) || !socket.Sleep(ctx, retryInterval):
			cause := cmp.Or(ctx.Err(), context.DeadlineExceeded)
			return fmt.Errorf("the group has %d of the %d members that it needs: %w", g.comm.Size(), g.minSize, cause)
		default:
			tooFewFor += retryInterval
		}
	}
}

// ensureSynced returns when this member has a working communicator, all of whose ranks have the state.
func (g *Group) ensureSynced(ctx context.Context) error {
	for {
		if g.broken {
			if err := g.repair(ctx); err != nil {
				return err
			}
		}
		if g.synced {
			return nil
		}
		if err := g.syncState(ctx); err != nil {
			if err := g.unlessRepairable(ctx, err); err != nil {
				return err
			}
			g.markBroken()
		}
	}
}

// repair replaces a communicator that has failed.
func (g *Group) repair(ctx context.Context) error {
	// A member without the state has no vote, or newcomers could evict its last holder.
	// By closing its communicator, it no longer counts towards a majority.
	if g.holds == noState || g.wasLate() {
		return g.rejoin(ctx)
	}
	began := time.Now()
	if g.leaving { // members that are busy with a step must not hold up one that is closing
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, g.admission.at(began)/2)
		defer cancel()
	}
	// A repair may have to wait out the silence limit. One that takes twice as long most likely has no majority.
	warning := time.AfterFunc(2*g.settings.Silence, func() {
		g.settings.Log.Warn("tutti: the group cannot go on until a majority of its members answers; "+
			"the silent ones may only be paused or cut off",
			"waited", time.Since(began).Round(time.Second))
	})
	repaired, err := g.comm.Repair(ctx, tutti.Option(settings.Elastic))
	warning.Stop()
	if err == nil {
		g.admission.observe(began, time.Now())
		g.switchTo(repaired)
	}
	isEvicted := errors.Is(err, tutti.ErrEvicted) || g.wasLate()
	if !isEvicted || g.leaving {
		return err
	}
	if failed := g.rejoin(ctx); failed != nil {
		return fmt.Errorf("%w, and could not join again: %w", err, failed)
	}
	return nil
}

// rejoin makes this member a newcomer again, and returns when it has been admitted.
func (g *Group) rejoin(ctx context.Context) error {
	g.holds = noState
	g.door.shut(false)
	g.switchTo(nil)
	g.deregister()
	return g.join(ctx)
}

// switchTo replaces the communicator, and closes the old one in the background.
// The new one, which may be nil, needs a state sync.
func (g *Group) switchTo(next *tutti.Comm) {
	g.stopWatch()
	g.watch = nil
	if g.comm != nil {
		old := g.comm
		g.closing.Go(func() { _ = old.Close() }) // its errors no longer matter
	}
	g.comm = next
	g.broken = false
	g.synced = false
}
