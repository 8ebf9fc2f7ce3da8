package engine

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/recorder"
)

// Inspect shows look the journal, and the operations that have begun and not ended, from any goroutine.
// A collective with no number is waiting for its GPU.
func (e *Engine) Inspect(look func(j *recorder.Recorder, pending []recorder.Entry)) {
	seen := make(chan struct{})
	if e.post(letter{run: func() {
		defer close(seen)
		var pending []recorder.Entry
		for op := range e.underWay {
			pending = append(pending, recorder.Entry{Record: op.record(), Began: op.began, Peer: int32(op.Peer)})
		}
		look(&e.journal, pending)
	}}) {
		<-seen
		return
	}
	look(&e.journal, nil) // nothing writes it once the mailbox is sealed
}

func (e *Engine) underWay(yield func(*pendingOp) bool) {
	for r := e.requests.first; r != nil; r = r.newer {
		for i := range r.operations {
			if op := &r.operations[i]; !op.done && (op.Kind.PointToPoint() || op == e.running.op) && !yield(op) {
				return
			}
		}
	}
}

// timeWaiters gives the operations that were not being timed a beginning. It visits each request only once.
func (e *Engine) timeWaiters(idleSince time.Time) {
	began := recorder.At(idleSince)
	if op := e.running.op; op != nil && op.began == 0 {
		op.began = began
	}
	for r := e.requests.untimed; r != nil; r = r.newer {
		for i := range r.operations {
			if op := &r.operations[i]; op.Kind.PointToPoint() && op.began == 0 {
				op.began = began
			}
		}
	}
	e.requests.untimed = nil
}
