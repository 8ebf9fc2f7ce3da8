package engine

import (
	"context"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/recorder"
)

// This file is the entry for a blocking call of one collective, which is the usual call. If the call repeats a recent one that took the
// fast path, a template stands in for both its check and the search for its plan. Those are a third of a small collective's instructions.

// repeat is a recent collective that can take the fast path.
type repeat struct {
	operation.Template
	plan  *cachedPlan
	bytes int
}

// repeats has room for a few calls in each pass of a loop, or for a root that goes round the ranks of a host.
type repeats [16]repeat

func (rs *repeats) of(op *operation.Op) *repeat {
	key := uint64(op.Src.Length+op.Dst.Length)<<16 + uint64(op.Reduction)<<8 + uint64(op.Kind)
	return &rs[(key*0x9e3779b97f4a7c15>>60+uint64(op.Rank))%uint64(len(rs))] // Fibonacci hashing
}

// Do is a blocking Submit for one operation on host memory, which it checks. If that is not valid, it returns the reason and runs nothing.
func (e *Engine) Do(ctx context.Context, op *operation.Op) (outcome *Outcome, invalid error) {
	if !e.thread.TryAcquire() {
		return e.checkAndDo(ctx, op, false)
	}
	r := e.repeats.of(op)
	if r.plan == nil || !r.Matches(op) || !e.undisturbed() || ctx.Err() != nil {
		return e.checkAndDo(ctx, op, true)
	}
	began, finished := e.collectives.runFast(r.plan, op.Dst.Data, op.Src.Data, r.bytes, true)
	if finished {
		e.thread.Release(true)
		return nil, nil
	}
	return e.resumeRepeat(ctx, op, began), nil
}

// checkAndDo is Do for a call that repeats none. It releases the progress lock, if the caller holds that.
func (e *Engine) checkAndDo(ctx context.Context, op *operation.Op, locked bool) (outcome *Outcome, invalid error) {
	var checked [1]operation.Checked
	if err := op.Check(e.health.rank, e.size, &checked[0]); err != nil {
		if locked {
			e.release()
		}
		return nil, err
	}
	if !locked {
		_, outcome = e.Submit(ctx, checked[:], Options{Wait: UntilDone})
		return outcome, nil
	}
	if cached := e.collectives.fastPlan(checked[:], true); cached != nil {
		if template, exists := operation.TemplateOf(op, &checked[0]); exists {
			*e.repeats.of(op) = repeat{template, cached, checked[0].Bytes}
		}
	}
	_, outcome = e.submitLocked(ctx, checked[:], Options{Wait: UntilDone})
	return outcome, nil
}

// resumeRepeat makes a request of a repeated collective that the fast path has left unfinished.
func (e *Engine) resumeRepeat(ctx context.Context, op *operation.Op, began recorder.Timestamp) *Outcome {
	var checked [1]operation.Checked
	_ = op.Check(e.health.rank, e.size, &checked[0]) // it has matched a template
	r := e.reuseRequest(checked[:])
	e.resume(ctx, r, began, UntilDone)
	return e.recycle(r)
}
