package engine

import (
	"context"
	"slices"
)

// A program replays a captured operation by launching a graph, and tells nobody. So while graphs exist the engine keeps
// polling, and each replay that it finds becomes a request like any other.
//
// A replay has reached its stream, which no queued operation on a stream that has yet to begin has. So it goes before all of those.
// A collective on host memory waits for the replays before it is submitted, so those at the head of the queue came earlier.

// Replayer finds the replays of a communicator's captured operations. Only the progress thread calls it.
type Replayer interface {
	// NextReplay returns a request for a replay that has begun, with the context that governs it, or nil if there is none.
	// It returns a collective only when those before it have ended. It reports whether any graph is left.
	NextReplay() (r *Request, ctx context.Context, more bool)
	// Abandon says that the engine will look for no more replays, because it has failed or closed.
	Abandon(failed bool)
}

// Follow has the engine poll a replayer until that has no graph left.
func (e *Engine) Follow(r Replayer) {
	posted := e.post(func() {
		e.replayer = r
		if e.Failure() != nil || e.closing.begun() {
			e.stopFollowing()
		}
	})
	if !posted {
		r.Abandon(e.Failure() != nil)
	}
}

func (e *Engine) stopFollowing() {
	if r := e.replayer; r != nil {
		e.replayer = nil
		r.Abandon(e.Failure() != nil)
	}
}

// idle reports whether no goroutine need drive the engine.
func (e *Engine) idle() bool {
	return e.requests.idle() && (e.closing.begun() || e.replayer == nil && !e.lingers())
}

// admitReplay admits the next replay, and reports whether there was one.
func (e *Engine) admitReplay() bool {
	r, ctx, more := e.replayer.NextReplay()
	if !more {
		e.replayer = nil
	}
	if r == nil {
		return false
	}
	r.ctx = ctx
	e.enter(r)
	for i := range slices.Backward(r.operations) {
		if op := &r.operations[i]; op.Kind.PointToPoint() {
			e.messages.held = slices.Insert(e.messages.held, 0, op)
		} else {
			e.collectives.addReplay(op)
		}
	}
	return true
}

// addReplay puts a collective before all on device memory that have not been signed.
func (c *collectives) addReplay(op *pendingOp) {
	if waiting := c.running; waiting != nil && waiting.seq == 0 {
		c.running = nil
		c.insert(&c.first, waiting)
	}
	at := &c.first
	for *at != nil && (*at).Program == nil {
		at = &(*at).next
	}
	c.insert(at, op)
}

// insert puts a collective at a link of the queue.
func (c *collectives) insert(at **pendingOp, op *pendingOp) {
	if *at == nil {
		c.last = op
	}
	op.next, *at = *at, op
}
