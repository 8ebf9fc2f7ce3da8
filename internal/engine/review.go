package engine

import (
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/transport"
)

const (
	// firstSleep bounds the first sleep of a wait, during which contexts are polled. That spares a
	// short wait the allocation that it takes for a context to wake it.
	firstSleep = 20 * time.Millisecond
	// longSleep bounds the later ones. Whatever should end them rings the doorbell.
	longSleep = time.Second
)

// review fails the communicator if its work should not go on, and otherwise returns how long it is safe to sleep.
// idleSince is zero if work has just moved. Otherwise a pass has just found nothing to do.
func (e *Engine) review(idleSince time.Time) time.Duration {
	now, limit := e.clock.Now(), firstSleep
	if e.Failure() != nil {
		e.abandon()
		return limit
	}
	stalled := !idleSince.IsZero()
	if stalled && now.Sub(idleSince) > firstSleep && !e.closing.begun() {
		e.requests.watchAllBut(0)
		limit = longSleep
	}
	e.requests.watchAllBut(maxPolled)
	for r := e.requests.firstToPoll(); r != nil; r = r.newer {
		if r.ctx.Err() != nil && !e.health.halted() {
			e.failUnlessFinished(r)
			return 0
		}
		if deadline, ok := r.ctx.Deadline(); ok {
			limit = min(limit, max(deadline.Sub(now), time.Millisecond))
		}
	}
	if stalled && (e.requests.programs > 0 || e.replayer != nil) {
		limit = min(limit, devicePollInterval(now.Sub(idleSince)))
	}
	if stalled && !e.thread.HasCommands() { // a command may bring the link in which a departed peer has left its message
		e.reviewPeers()
	}
	switch {
	case e.health.halted():
		limit = min(limit, max(e.health.failsAt.Sub(now), 0))
		if limit == 0 {
			e.fail(e.health.suspicion)
		}
	case e.closing.begun():
		e.reviewClose(now, idleSince)
	}
	return limit
}

// failUnlessFinished fails the communicator because a request's context has ended. A stream may be ahead of the engine,
// and a program that has seen it pass an operation may end that operation's context.
func (e *Engine) failUnlessFinished(r *Request) {
	if r.onStream {
		e.catchUp()
		if r.ended {
			e.requests.contexts.ended = true // so that the next review polls the requests that this one has not come to
			return
		}
	}
	seq, peers := e.awaited(r)
	e.failForContext(r.ctx.Err(), seq, peers)
}

// FailBehindReplay fails the communicator because a context has ended while its call waited for a replay.
func (e *Engine) FailBehindReplay(ended error) {
	e.query(func() { e.failForContext(ended, max(e.collectives.history.Latest(), 1), nil) })
}

// failForContext fails the communicator because a context has ended. It names the peers of the messages that were
// awaited, and the ranks that have not come to a collective, unless seq is 0.
func (e *Engine) failForContext(ended error, seq uint64, absent []int) {
	notice := e.health.contextEnded(ended)
	notice.FromCollective = seq > 0 && absent == nil
	if seq > 0 {
		absent = append(absent, e.health.monitor.Stragglers(seq)...)
	}
	notice.Absent = slices.Compact(slices.Sorted(slices.Values(absent)))
	e.fail(notice)
}

// reviewPeers looks for work that waits for a peer in vain.
func (e *Engine) reviewPeers() {
	h := &e.health
	if e.closing.begun() && !h.halted() && e.requests.onlyUnmatchedReceives() {
		return // Close is about to end them, and a peer that leaves first must not make a failure of that
	}
	if rank, err := e.endpoint.AwaitedBroken(); err != nil {
		h.suspect(&failure.Notice{Cause: failure.Unreachable, Rank: rank, Detail: err.Error()}, causeWait)
	}
	if rank, found := e.awaitedDeparted(); found {
		h.departure(rank)
	}
}

// awaitedDeparted returns a peer that has closed although some work waits for it.
func (e *Engine) awaitedDeparted() (rank int, found bool) {
	if suspicion := e.health.suspicion; suspicion != nil {
		// The work has halted, so only a suspect whose link has broken is known to hold it up.
		return suspicion.Rank, suspicion.Cause == failure.Unreachable && e.endpoint.HasDeparted(suspicion.Rank)
	}
	if rank, found := e.endpoint.AwaitedDeparted(); found {
		return rank, true
	}
	if index := e.collectives.blockedOn(); index != transport.Anyone {
		if rank := e.collectives.interpreter.host[index]; e.endpoint.HasDeparted(rank) {
			return rank, true
		}
	}
	if i := slices.IndexFunc(e.collectives.interpreter.awaited, e.endpoint.HasDeparted); i >= 0 {
		return e.collectives.interpreter.awaited[i], true
	}
	return e.endpoint.WildcardsOrphaned()
}

// fail fails the communicator for a reason that was found here.
func (e *Engine) fail(notice *failure.Notice) {
	e.health.declare(notice)
	e.abandon()
}

// abandon halts all work, and ends every request with the communicator's failure.
func (e *Engine) abandon() {
	notice := e.Failure()
	e.health.halt(notice, time.Time{})
	e.endpoint.Abandon()
	e.endAll(notice)
	e.stopFollowing()
}

// endAll ends every request with a failure. The endpoint must have given back their buffers.
func (e *Engine) endAll(notice *failure.Notice) {
	for op := range e.underWay {
		e.requests.recorder.Fail(new(op.record()), op.Peer, op.began)
	}
	e.collectives.dropAll()
	e.messages.dropHeld()
	e.requests.programs = 0
	for !e.requests.idle() {
		r := e.requests.list.last
		r.Outcome = Outcome{Failure: notice, During: e.firstUnfinished(r), Ended: r.ctx.Err()}
		if r.Outcome.Ended != nil {
			seq, peers := e.awaited(r)
			r.Outcome.Collective, r.Outcome.Peers = seq > 0, peers
		}
		e.requests.retire(r)
	}
}

// firstUnfinished returns the record of a request's first unfinished operation. One that never started gets the next number.
func (e *Engine) firstUnfinished(r *Request) operation.Record {
	i := slices.IndexFunc(r.operations, func(op pendingOp) bool { return !op.done })
	if i < 0 {
		return operation.Record{}
	}
	record := r.operations[i].record()
	switch {
	case record.Seq != 0:
	case record.Kind.PointToPoint():
		record.Seq = e.messages.started + 1
	default:
		record.Seq = e.collectives.history.Latest() + 1
	}
	return record
}
