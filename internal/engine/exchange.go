package engine

import (
	"context"
	"slices"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// Exchange is the short way through a plan that is marked Exchange: a small
// collective on one host, where the interpreter would cost more than
// the cache misses do. It leaves the same marks on the board, so peers may go
// either way, and it hands the interpreter anything but a prompt success.
//
// It runs only a call that was planned lately, on an idle engine, and not a
// ScaledSum. The outcome is nil unless the call failed.
func (e *Engine) Exchange(ctx context.Context, made *operation.Call, out, in unsafe.Pointer) (ran bool, outcome *Outcome) {
	if !e.token.TryLock() {
		return false, nil
	}
	cached := e.exchangePlan(made)
	ran = cached != nil && ctx.Err() == nil
	if ran {
		size, began, finished := e.tryExchange(cached, out, in, true)
		if !finished {
			outcome = e.finishLate(ctx, cached, Op{Checked: operation.Checked{Shape: cached.shape, Out: out, In: in, Bytes: size}}, began)
		}
	}
	e.release()
	return ran, outcome
}

// StartExchange is to Attend what Exchange is to Do. Only if the call does not succeed promptly does it ask late for a
// context and an empty request, which it then attends. With no time to attend, it looks for each peer just once.
func (e *Engine) StartExchange(made *operation.Call, out, in unsafe.Pointer, limit time.Duration, late func() (context.Context, *Request)) (ran bool) {
	if !e.token.TryLock() {
		return false
	}
	cached := e.exchangePlan(made)
	if cached != nil {
		size, began, finished := e.tryExchange(cached, out, in, limit > 0)
		if !finished {
			ctx, r := late()
			e.takeOver(ctx, r, cached, Op{Checked: operation.Checked{Shape: cached.shape, Out: out, In: in, Bytes: size}}, began)
			e.driveFor(r, limit)
		}
	}
	e.release()
	return cached != nil
}

// exchangePlan returns a call's plan if the call can go the short way now, and otherwise nil.
func (e *Engine) exchangePlan(made *operation.Call) *cachedPlan {
	cached := *e.plans.recentFor(made)
	if cached == nil || cached.OneShot == nil || cached.shape.Call != *made || !e.undisturbed() {
		return nil
	}
	if cached.OneShot.Publishes {
		if _, free := e.Staging.Claim(e.running.base); !free {
			return nil
		}
	}
	return cached
}

// tryExchange gives a call its place among the collectives, and publishes. It returns what the journal needs if the call has not finished.
func (e *Engine) tryExchange(cached *cachedPlan, out, in unsafe.Pointer, waits bool) (size int, began recorder.Timestamp, finished bool) {
	made := &cached.shape.Call
	published := cached.OneShot.Size
	size = published
	if made.Kind == operation.AllGather {
		size *= e.Size
	}
	began = e.journal.Begin(size)
	e.enter(made, cached.fingerprint, 0)
	finished = e.exchange(cached.OneShot, out, in, waits)
	if finished {
		e.journal.End(&e.running.stamp.Record, 0, size, began)
	}
	return size, began, finished
}

func (e *Engine) undisturbed() bool {
	return e.idle() && !e.hasMail.Load() && e.Failure() == nil && !e.halted() && !e.closing()
}

// besideFlag is how much of an inline slot is in the flag's own cache line.
const besideFlag = 16

// exchange publishes some bytes, and reports whether it could then finish with its block of each rank's.
// Unless it waits, it gives up at the first rank that has not published.
func (e *Engine) exchange(shot *plan.OneShot, out, in unsafe.Pointer, waits bool) bool {
	size, block := shot.Size, shot.Block
	r := &e.running
	round, job, own := r.base, &r.job, 0
	if size > block {
		own = e.Rank * block
	}
	gives, takes := shot.Publishes, shot.End > 0
	if gives {
		reduce.Copy(e.shown(e.Rank, round, size), in, size, false)
		e.Staging.Publish(round, 0, &r.stamp)
	}
	if size > besideFlag {
		sys.Reserve(e.shown(e.Rank, round+1, size), size) // the next call is likely the same size, and any rank may be its root
	}
	kind, first, end := r.stamp.Kind, 0, e.Size
	if kind == operation.Broadcast {
		first, end = int(r.stamp.Root), int(r.stamp.Root)+1
	} else if waits && e.Patience.Home != nil && len(e.Patience.Home.Sharers) > 0 && !kind.Rooted() {
		e.linger(round)
	}

	for rank, idlePasses := first, 0; takes && rank < end; {
		input := in
		if rank != e.Rank {
			stamp := e.Staging.Published(rank, round, 0)
			if idlePasses++; stamp == nil && waits && idlePasses <= e.Patience.Spins+yieldsPerClock {
				e.pause(idlePasses)
				continue
			}
			if stamp == nil || stamp.Record != r.stamp.Record {
				job.Reset()
				return false
			}
			input = e.shown(rank, round, size)
			idlePasses--
		}
		if job.Inputs = append(job.Inputs, unsafe.Add(input, own)); r.stamp.Op == reduce.Avg {
			job.Weights = append(job.Weights, 1)
		}
		rank++
	}
	switch {
	case size == 0 || !takes:
	case kind.Reduces():
		job.Op, job.Type, job.Size, job.Out, job.NonTemporal = r.stamp.Op, r.stamp.Type, block, out, false
		job.Run()
	default:
		for rank, input := range job.Inputs {
			reduce.Copy(unsafe.Add(out, rank*block), input, block, false)
		}
	}
	job.Reset()
	if !kind.Rooted() {
		e.Staging.Passed(round)
	}
	e.Staging.Finish(round)
	r.base++
	return true
}

// shown returns where a rank publishes that many bytes.
func (e *Engine) shown(rank int, round uint64, size int) unsafe.Pointer {
	if size <= plan.InlineSize {
		return e.Staging.Inline(rank, round, 0)
	}
	return e.Staging.Slot(rank, round)
}

// takeOver makes a request of an exchange that has published, so that the interpreter runs the rest of its plan.
func (e *Engine) takeOver(ctx context.Context, r *Request, cached *cachedPlan, op Op, began recorder.Timestamp) {
	*r.Add() = op
	r.ctx, r.operations[0].request, r.operations[0].began = ctx, r, began
	e.enlist(r)
	e.load(&r.operations[0], cached.Plan)
	e.running.step = 1 + slices.IndexFunc(cached.Steps, func(s plan.Step) bool { return s.Action == plan.Publish })
}

// finishLate takes an exchange over and drives it to its end. The outcome is nil unless it failed.
func (e *Engine) finishLate(ctx context.Context, cached *cachedPlan, op Op, began recorder.Timestamp) *Outcome {
	r := e.Borrow()
	defer e.Return(r)
	e.takeOver(ctx, r, cached, op, began)
	e.drive(func() bool { return r.ended })
	if r.Outcome.Failure == nil {
		return nil
	}
	return new(r.Outcome)
}
