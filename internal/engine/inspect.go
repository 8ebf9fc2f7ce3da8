package engine

import (
	"context"
	"slices"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/recorder"
)

// query has the progress thread call f, and waits for that. It reports false, without calling f, if the engine has closed.
func (e *Engine) query(f func()) bool {
	answered := make(chan struct{})
	posted := e.post(func() {
		defer close(answered)
		f()
	})
	if posted {
		<-answered
	}
	return posted
}

// CatchUp ends the collectives that a device has finished by itself, and returns once no collective can move at once.
// By then the requests that were started before it have their places in the order.
func (e *Engine) CatchUp() { e.query(e.catchUp) }

func (e *Engine) catchUp() {
	for !e.health.halted() && (e.replayer != nil && e.admitReplay() || e.requests.programs > 0 && e.collectives.advance()) {
		continue
	}
}

// Inspect calls look with the flight recorder, and with the operations that have begun and not ended.
// A collective that has no number is waiting for its GPU. The recorder is valid only during the call.
func (e *Engine) Inspect(look func(flight *recorder.Recorder, pending []recorder.Entry)) {
	open := e.query(func() {
		var pending []recorder.Entry
		for op := range e.underWay {
			pending = append(pending, recorder.Entry{Record: op.record(), Began: op.began, Peer: int32(op.Peer)})
		}
		look(&e.requests.recorder, pending)
	})
	if !open {
		look(&e.requests.recorder, nil) // nothing writes it once the mailbox is sealed
	}
}

// underWay yields the unfinished messages and the running collective.
func (e *Engine) underWay(yield func(*pendingOp) bool) {
	for op := range e.requests.unfinished {
		if (op.Kind.PointToPoint() || op == e.collectives.running) && !yield(op) {
			return
		}
	}
}

// Awaited returns the number of the collective that holds up a started request, or 0, and the peers of the request's
// unfinished messages. A receive from any source waits for all the ranks that could send.
func (e *Engine) Awaited(r *Request) (seq uint64, peers []int) {
	e.query(func() { seq, peers = e.awaited(r) })
	return seq, slices.Clone(peers)
}

// awaited is Awaited on the progress thread. The caller may append to the list, but not change it.
func (e *Engine) awaited(r *Request) (seq uint64, peers []int) {
	hasWildcard := false
	for i := range r.operations {
		switch op := &r.operations[i]; {
		case op.done:
		case !op.Kind.PointToPoint():
			seq = max(e.collectives.history.Latest(), 1)
		case op.Peer == operation.AnySource:
			hasWildcard = true
		default:
			peers = append(peers, op.Peer)
		}
	}
	if hasWildcard {
		peers = append(e.endpoint.PossibleSenders(), peers...)
	}
	return seq, peers
}

// Pending notes the requests that have been made so far, and does not wait. The function that it returns
// waits until those have ended, and reports false if its context did first.
func (e *Engine) Pending() (wait func(ctx context.Context) bool) {
	counted := make(chan chan struct{}, 1)
	posted := e.post(func() {
		ends := make(chan struct{}, e.requests.list.count)
		for r := e.requests.list.first; r != nil; r = r.newer {
			r.listeners = append(r.listeners, ends)
		}
		counted <- ends
	})
	return func(ctx context.Context) bool {
		if !posted {
			return true
		}
		ends := <-counted
		for range cap(ends) {
			select {
			case <-ends:
			case <-ctx.Done():
				return false
			}
		}
		return true
	}
}
