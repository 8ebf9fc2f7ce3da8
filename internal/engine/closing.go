package engine

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// closeGrace is how long Close waits for operations that do not move.
const closeGrace = 500 * time.Millisecond

func (e *Engine) closing() bool { return !e.closeBy.IsZero() }

// outOfTime reports whether Close has waited long enough for this rank's operations. idleSince is zero if work has just moved.
func (e *Engine) outOfTime(now, idleSince time.Time) bool {
	quietFor := min(now.Sub(idleSince), now.Sub(e.closeBy.Add(-e.CloseLimit)))
	return now.After(e.closeBy) || !idleSince.IsZero() && quietFor > closeGrace
}

// onlyUnmatchedReceives reports whether each unfinished operation is a receive that no message has matched.
func (e *Engine) onlyUnmatchedReceives() bool {
	for r := e.requests.first; r != nil; r = r.newer {
		for i := range r.operations {
			op := &r.operations[i]
			if !op.done && (op.Kind != operation.Recv || op.matched) {
				return false
			}
		}
	}
	return true
}

// cutShort ends the operations for which Close has waited in vain. That fails the communicator, unless they are all
// unmatched receives. No peer knows of those, so Close goes on to deliver what this rank has sent, as if it had never posted them.
func (e *Engine) cutShort() {
	notice := &failure.Notice{Cause: failure.Closed, Rank: e.Rank, Detail: "its own operations were unfinished"}
	if !e.onlyUnmatchedReceives() {
		e.fail(notice)
		return
	}
	for _, p := range e.busy {
		p.posted[tagged] = index{}
		p.pending = 0
	}
	e.cancelled = notice
	e.endAll(notice)
}

// Cancelled returns what ended the receives that Close cut short without a failure, or nil. It is for the caller of Close, afterwards.
func (e *Engine) Cancelled() *failure.Notice { return e.cancelled }
