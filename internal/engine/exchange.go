package engine

import (
	"context"
	"slices"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/call"
	"github.com/tutti-ccl/tutti/internal/journal"
	"github.com/tutti-ccl/tutti/internal/plan"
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
func (e *Engine) Exchange(ctx context.Context, made *call.Call, out, in unsafe.Pointer) (ran bool, outcome *Outcome) {
	if !e.token.TryLock() {
		return false, nil
	}
	cached := *e.plans.recentFor(made)
	if ran = cached != nil && cached.Exchange && cached.shape.Call == *made && e.undisturbed() && ctx.Err() == nil; ran {
		if gives, _ := plan.Roles(made, e.Rank); gives {
			_, ran = e.Board.Claim(e.running.base)
		}
	}
	if ran {
		size := plan.Published(made, e.Size)
		if made.Kind == call.AllGather {
			size *= e.Size
		}
		began := e.journal.Begin(size)
		if e.enter(made, cached.fingerprint, 0); e.exchange(plan.Published(made, e.Size), cached.Stride, out, in) {
			e.journal.End(&e.running.stamp.Record, 0, size, began)
		} else {
			outcome = e.takeOver(ctx, cached, Op{Shape: cached.shape, Out: out, In: in, Bytes: size}, began)
		}
	}
	e.release()
	return ran, outcome
}

func (e *Engine) undisturbed() bool {
	return e.idle() && !e.hasMail.Load() && e.Failure() == nil && !e.halted() && e.closeBy.IsZero()
}

// besideFlag is how much of an inline slot is in the flag's own cache line.
const besideFlag = 16

// exchange publishes some bytes, and reports whether it could then finish with its block of each rank's.
func (e *Engine) exchange(size, block int, out, in unsafe.Pointer) bool {
	r := &e.running
	round, job, own := r.base, &r.job, 0
	if size > block {
		own = e.Rank * block
	}
	gives, takes := plan.Roles(&r.stamp.Call, e.Rank)
	if gives {
		reduce.Copy(e.shown(e.Rank, round, size), in, size, false)
		e.Board.Publish(round, 0, &r.stamp)
	}
	if size > besideFlag {
		sys.Reserve(e.shown(e.Rank, round+1, size), size) // the next call is likely the same size, and any rank may be its root
	}
	kind, first, end := r.stamp.Kind, 0, e.Size
	if kind == call.Broadcast {
		first, end = int(r.stamp.Root), int(r.stamp.Root)+1
	} else if e.Patience.Home != nil && len(e.Patience.Home.Sharers) > 0 && !kind.Rooted() {
		e.linger(round)
	}

	for rank, idlePasses := first, 0; takes && rank < end; {
		input := in
		if rank != e.Rank {
			stamp := e.Board.Published(rank, round, 0)
			if idlePasses++; stamp == nil && idlePasses <= e.Patience.Spins+yieldsPerClock {
				e.pause(idlePasses)
				continue
			}
			if stamp == nil || stamp.Record != r.stamp.Record {
				job.Forget()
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
		job.Op, job.Type, job.Size, job.Out, job.Stream = r.stamp.Op, r.stamp.Type, block, out, false
		job.Run()
	default:
		for rank, input := range job.Inputs {
			reduce.Copy(unsafe.Add(out, rank*block), input, block, false)
		}
	}
	job.Forget()
	if !kind.Rooted() {
		e.Board.Passed(round)
	}
	e.Board.Finish(round)
	r.base++
	return true
}

// shown returns where a rank publishes that many bytes.
func (e *Engine) shown(rank int, round uint64, size int) unsafe.Pointer {
	if size <= plan.InlineSize {
		return e.Board.Inline(rank, round, 0)
	}
	return e.Board.Slot(rank, round)
}

// takeOver makes a request of an exchange that has published, and interprets the rest of its plan.
func (e *Engine) takeOver(ctx context.Context, cached *cachedPlan, op Op, began journal.Moment) *Outcome {
	r := e.Borrow()
	defer e.Return(r)
	*r.Add() = op
	r.ctx, r.operations[0].request, r.operations[0].began = ctx, r, began
	e.enlist(r)
	e.load(&r.operations[0], cached.Plan)
	e.running.step = 1 + slices.IndexFunc(cached.Steps, func(s plan.Step) bool { return s.Action == plan.Publish })
	e.drive(func() bool { return r.ended })
	if r.Outcome.Failure == nil {
		return nil
	}
	return new(r.Outcome)
}
