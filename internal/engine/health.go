package engine

import (
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti/internal/engine/p2p"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/progress"
)

// causeWait is how long a symptom waits for its cause to be announced. For example, a link also breaks
// when its peer reacts to the death of a third rank, and the error should name that third rank.
const causeWait = time.Second

// health is whether the communicator works, as far as this rank knows.
//
// A problem that shows in the middle of a pass is first a suspicion. That halts all work but ends no request, so the
// pass can unwind safely. A later review turns the suspicion into the failure, unless a better reason has come by then.
type health struct {
	rank     int
	monitor  Monitor
	history  *operation.History
	clock    progress.Clock
	endpoint *p2p.Endpoint

	failure atomic.Pointer[failure.Notice] // set once, by any goroutine

	suspicion *failure.Notice // why the work has halted, or nil
	failsAt   time.Time       // when the suspicion becomes the failure
}

// halted reports that no buffer and no link may be touched any more.
func (h *health) halted() bool { return h.suspicion != nil }

// halt stops all work, and replaces any earlier suspicion.
func (h *health) halt(notice *failure.Notice, failsAt time.Time) {
	h.suspicion = notice
	h.failsAt = failsAt
	h.endpoint.Halt()
}

// suspect halts all work, unless it has halted. The communicator fails with notice unless a better reason comes within wait.
func (h *health) suspect(notice *failure.Notice, wait time.Duration) {
	if !h.halted() {
		h.halt(notice, h.clock.Now().Add(wait))
	}
}

// declare makes a notice the communicator's failure and tells the other ranks, unless it has failed already.
func (h *health) declare(notice *failure.Notice) {
	if h.failure.CompareAndSwap(nil, notice) {
		h.monitor.Broadcast(notice)
	}
}

// mismatch handles data from a peer whose call signature is not the one expected.
func (h *health) mismatch(peer int, ours, theirs operation.Record) {
	d := operation.Difference{Ours: ours, Theirs: theirs, Earlier: true}
	if !ours.Kind.PointToPoint() && theirs.Seq < ours.Seq {
		if earlier, found := h.history.Compare([]operation.Record{theirs}); found {
			d = earlier
		}
	}
	if ours.Kind.PointToPoint() || d.Ours.Seq == d.Theirs.Seq && d.Ours.Call != d.Theirs.Call {
		h.suspect(failure.Mismatch(h.rank, peer, d), 0)
	} else {
		h.suspectMismatch(failure.Mismatch(h.rank, peer, d))
	}
}

// suspectMismatch handles a mismatch of which only the call histories will tell which call it was.
func (h *health) suspectMismatch(vague *failure.Notice) {
	if known := h.monitor.CheckMismatch(); known != nil {
		h.suspect(known, 0)
	} else {
		h.suspect(vague, causeWait)
	}
}

// badFrame handles a frame that breaks the protocol.
func (h *health) badFrame(peer int, detail string) {
	h.suspect(&failure.Notice{Cause: failure.Unreachable, Rank: peer, Detail: detail}, 0)
}

// departure handles a peer that has closed while an operation needs it. The next review fails the communicator.
func (h *health) departure(peer int) {
	notice := h.monitor.CheckMismatch() // a peer that made a different call may well have finished it and left
	if notice == nil {
		notice = &failure.Notice{Cause: failure.Closed, Rank: peer}
	}
	h.halt(notice, time.Time{})
}

// contextEnded returns the notice for an operation whose context has ended.
func (h *health) contextEnded(err error) *failure.Notice {
	return &failure.Notice{Cause: failure.CauseOf(err), Rank: h.rank}
}
