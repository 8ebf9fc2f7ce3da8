package engine

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// This file is the fast path of collectives. It runs a short collective on its caller with no request, since a request would cost as
// much as the collective. A one-shot runs without its steps too (oneshot.go). If a peer is late or differs, the interpreter keeps
// its place, and the collective goes on as a request.

// maxFastBytes bounds the time for which the fast path looks at neither its context nor the mailbox.
const maxFastBytes = 256 << 10

// fastPlan returns a plan if ops are one collective that can take the fast path, and otherwise nil.
// The collective must have been planned lately. A caller that does not wait gets only a one-shot, which is very short.
func (c *collectives) fastPlan(ops []operation.Checked, waits bool) *cachedPlan {
	op := &ops[0]
	if len(ops) > 1 || op.Bytes > maxFastBytes || op.Op == reduce.ScaledSum { // a one-shot gathers no factors
		return nil
	}
	cached := c.interpreter.plans.recentOf(&op.Shape)
	if cached == nil || cached.oneShot == nil && (!waits || cached.Transfers > 0 && cached.Offer == nil) {
		return nil
	}
	return cached
}

// runFast runs a collective on the fast path. Unless it has finished, the caller must resume it.
func (c *collectives) runFast(cached *cachedPlan, out, in unsafe.Pointer, bytes int, waits bool) (began recorder.Timestamp, finished bool) {
	it := &c.interpreter
	it.signature.Advance(&cached.shape.Call, cached.fingerprint)
	it.signature.Factor = 0
	offered := cached.Offer != nil && it.offer(cached, out, in)
	oneShot := !offered && cached.oneShot != nil && it.publishOneShot(cached.oneShot, in)

	// The bookkeeping comes after the first store for the peers, so that it overlaps the cache misses between the ranks.
	began = c.requests.recorder.Begin(bytes)
	c.history.Append(&it.signature.Record)

	switch {
	case oneShot && it.finishOneShot(cached.oneShot, out, in, waits):
		finished = true
	case oneShot: // a peer is late or differs, so the steps go on from the wait
		it.takeBuffers(out, in, bytes)
		it.load(cached.Plan)
		it.skipPublish()
	case offered: // the answers choose the plan
		it.takeBuffers(out, in, bytes)
		finished = it.runBriefly(waits)
	default:
		it.takeBuffers(out, in, bytes)
		it.load(cached.Plan)
		finished = it.runBriefly(waits)
	}
	if finished {
		c.requests.recorder.End(&it.signature.Record, 0, bytes, began)
	}
	return began, finished
}

// runBriefly runs the loaded plan until it ends, and reports whether it has. It stops at a wait that is not brief.
// It also stops once it finds that the plan has transfers, which it may have started, since only the whole engine can finish those.
func (it *interpreter) runBriefly(waits bool) bool {
	for idlePasses := 0; !it.health.halted() && (it.unsettled != nil || it.plan.Transfers == 0); {
		moved, ended := it.advance()
		switch {
		case ended:
			return true
		case moved:
			idlePasses = 0
		case !waits || idlePasses == it.thread.BriefWait():
			return false
		default:
			idlePasses++
			it.thread.Pause(idlePasses)
		}
	}
	return false
}

// resume makes a collective that the fast path has begun the running one.
func (c *collectives) resume(op *pendingOp, began recorder.Timestamp) {
	op.began, op.seq = began, c.interpreter.signature.Seq
	c.running = op
}
