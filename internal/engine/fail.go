package engine

import (
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// verdictWait is how long a symptom waits for its cause to be announced. A
// link also breaks when its peer reacts to the death of a third rank.
const verdictWait = time.Second

// halted reports that no buffer and no link may be touched any more.
func (e *Engine) halted() bool { return e.doubt != nil }

// fail fails the communicator for a reason found here.
func (e *Engine) fail(notice *failure.Notice) {
	if e.failure.CompareAndSwap(nil, notice) {
		e.World.Share(notice)
	}
	e.abandon()
}

// abandon ends every request with the communicator's failure.
func (e *Engine) abandon() {
	e.doubt = e.Failure()
	for _, p := range e.busy {
		if lender, lends := p.conn.(transport.SingleCopier); lends {
			lender.Revoke()
		}
	}
	e.endAll(e.doubt)
}

// endAll ends every request with a failure. No link may have a use for their buffers.
func (e *Engine) endAll(notice *failure.Notice) {
	for op := range e.underWay {
		e.journal.Fail(new(op.record()), op.Peer, op.began)
	}
	e.running.op, e.queue.head, e.held, e.programs = nil, nil, nil, 0
	e.wildcards.posted = index{}
	for !e.idle() {
		r := e.requests.last
		r.Outcome.Failure = notice
		if i := slices.IndexFunc(r.operations, func(op pendingOp) bool { return !op.done }); i >= 0 {
			r.Outcome.During = e.numbered(&r.operations[i])
		}
		if r.Outcome.Ended = r.ctx.Err(); r.Outcome.Ended != nil {
			seq, peers := e.awaited(r)
			r.Outcome.Collective, r.Outcome.Peers = seq > 0, peers
		}
		e.retire(r)
	}
}

// numbered returns an operation's record, with the next number if it never started.
func (e *Engine) numbered(op *pendingOp) operation.Record {
	record := op.record()
	switch {
	case op.seq != 0:
	case op.Kind.PointToPoint():
		record.Seq = e.messages + 1
	default:
		record.Seq = e.History.Latest() + 1
	}
	return record
}

// suspect halts all work, and fails with notice unless a better reason comes in time.
// Unlike fail it ends no request, so it is safe in the middle of a pass.
func (e *Engine) suspect(notice *failure.Notice, wait time.Duration) {
	if e.doubt == nil {
		e.doubt, e.doubtUntil = notice, time.Now().Add(wait)
	}
}

// mismatch handles data from a peer whose stamp is not the one expected.
func (e *Engine) mismatch(peer int, ours, theirs operation.Record) {
	d := operation.Difference{Ours: ours, Theirs: theirs, Earlier: true}
	if !ours.Kind.PointToPoint() && theirs.Seq < ours.Seq {
		if earlier, found := e.History.Compare([]operation.Record{theirs}); found {
			d = earlier
		}
	}
	if ours.Kind.PointToPoint() || d.Ours.Seq == d.Theirs.Seq && d.Ours.Call != d.Theirs.Call {
		e.suspect(failure.Mismatch(e.Rank, peer, d), 0)
	} else if known := e.World.CheckMismatch(); known != nil {
		e.suspect(known, 0)
	} else {
		e.suspect(failure.Mismatch(e.Rank, peer, d), verdictWait) // the ledgers will tell which call it was
	}
}

func (e *Engine) gaveUp(err error) *failure.Notice {
	return &failure.Notice{Cause: failure.CauseOf(err), Rank: e.Rank}
}

// review fails the communicator if its work should not go on, and otherwise
// returns how long it is safe to sleep. idleSince is zero if work has just
// moved; if not, a pass has just found nothing to do.
func (e *Engine) review(idleSince time.Time) time.Duration {
	now, limit := time.Now(), nap
	if e.Failure() != nil {
		e.abandon()
		return limit
	}
	if !idleSince.IsZero() && now.Sub(idleSince) > nap && !e.closing() {
		e.watchContexts(0)
		limit = longSleep
	}
	e.watchContexts(mostPolled)
	for r := e.firstToPoll(); r != nil; r = r.newer {
		if err := r.ctx.Err(); err != nil && e.doubt == nil {
			seq, absent := e.awaited(r)
			notice := e.gaveUp(err)
			if notice.FromCollective = seq > 0 && absent == nil; seq > 0 {
				absent = append(absent, e.World.Stragglers(seq)...)
			}
			notice.Absent = slices.Compact(slices.Sorted(slices.Values(absent)))
			e.fail(notice)
			return limit
		}
		if deadline, ok := r.ctx.Deadline(); ok {
			limit = min(limit, max(deadline.Sub(now), time.Millisecond))
		}
	}
	stalled := !idleSince.IsZero()
	if stalled {
		if e.programs > 0 {
			limit = min(limit, pollInterval(now.Sub(idleSince)))
		}
		if !e.hasMail.Load() { // the mail may bring the link in which a departed peer has left its message
			e.reviewPeers()
		}
	}
	switch closing := e.closing(); {
	case e.doubt != nil:
		if limit = min(limit, max(e.doubtUntil.Sub(now), 0)); limit == 0 {
			e.fail(e.doubt)
		}
	case closing && !e.idle():
		if e.outOfTime(now, idleSince) {
			e.cutShort()
		}
	case closing && now.After(e.closeBy.Add(e.DeliveryLimit-e.CloseLimit)):
		if p := e.unsettled(); p != nil {
			e.fail(&failure.Notice{Cause: failure.Silent, Rank: p.rank, Detail: "it did not acknowledge what was sent to it"})
		}
	}
	return limit
}

// reviewPeers looks for work that waits for a peer in vain.
func (e *Engine) reviewPeers() {
	if e.closing() && e.doubt == nil && e.onlyUnmatchedReceives() {
		return // Close is about to end them, and a peer that leaves first must not make a failure of that
	}
	for _, p := range e.busy {
		if p.pending > 0 && p.broken != nil {
			e.suspect(&failure.Notice{Cause: failure.Unreachable, Rank: p.rank, Detail: p.broken.Error()}, verdictWait)
		}
	}
	if e.doubt != nil && e.doubt.Cause != failure.Unreachable {
		return
	}
	needed := e.departedButNeeded()
	if needed < 0 {
		return
	}
	// A peer that made a different call may well have finished it and left.
	if e.doubt = e.World.CheckMismatch(); e.doubt == nil {
		e.doubt = &failure.Notice{Cause: failure.Closed, Rank: needed}
	}
	e.doubtUntil = time.Time{}
}

func (e *Engine) departedButNeeded() int {
	if e.doubt != nil { // work has stopped, so only the suspect is known to hold it up
		if e.peer(e.doubt.Rank).departed {
			return e.doubt.Rank
		}
		return -1
	}
	for _, p := range e.busy {
		if p.pending > 0 && p.departed {
			return p.rank
		}
	}
	if r := &e.running; r.op != nil && r.blockedOn != transport.Anyone && e.peer(e.Host[r.blockedOn]).departed {
		return e.Host[r.blockedOn]
	}
	if e.wildcardsWaitInVain() {
		return e.departed[len(e.departed)-1]
	}
	return -1
}
