package engine

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/progress"
)

// closeGrace is how long Close waits for operations that do not move.
const closeGrace = 500 * time.Millisecond

// closing is the state of Close, and its deadlines.
type closing struct {
	limit, deliveryLimit time.Duration // from Config

	began     time.Time       // zero until Close
	cancelled *failure.Notice // why Close ended some receives, if it did so without a failure

	// A rank's zero-copy call moves while its peers read, although the rank itself only waits.
	chunksRead uint64
	peersMoved time.Time
}

func (c *closing) begun() bool { return !c.began.IsZero() }

func (c *closing) pastLimit(now time.Time) bool { return now.Sub(c.began) > c.limit }

// outOfTime reports whether Close has waited long enough for this rank's operations. idleSince is zero if work has just moved.
func (c *closing) outOfTime(now, idleSince time.Time) bool {
	quietFor := min(now.Sub(idleSince), now.Sub(c.began), now.Sub(c.peersMoved))
	return c.pastLimit(now) || !idleSince.IsZero() && quietFor > closeGrace
}

// Close refuses new requests, lets those in progress finish while they move, waits until peers
// have what was sent to them, and closes the links. It must be called once.
//
// The wait is needed because closing a socket that has unread data discards its unsent tail.
func (e *Engine) Close() {
	began := e.clock.Now()
	e.thread.Stop(progress.Func(func() { e.closing.began = began }))
	e.thread.Drive(e.caughtUp)
	e.stopFollowing()
	e.thread.Drive(e.drained)
	e.thread.Seal()
	e.sweeper.Close()
	e.endpoint.Close()
	e.collectives.free()
	e.repeats = repeats{}
}

// caughtUp reports whether no request is in progress, not even for a replay that has not been found yet.
func (e *Engine) caughtUp() bool {
	return e.requests.idle() && (e.replayer == nil || e.health.halted() || !e.admitReplay())
}

// Cancelled returns what ended the receives that Close cut short without a failure, or nil. It is for the caller of Close, afterwards.
func (e *Engine) Cancelled() *failure.Notice { return e.closing.cancelled }

// drained reports whether Close need wait for no more acknowledgements.
func (e *Engine) drained() bool {
	if e.Failure() != nil {
		return true
	}
	e.endpoint.Sweep()
	// Past the limit, Close leaves behind a peer that is merely paused, and will find all its data when it wakes.
	_, found := e.endpoint.Drain(e.closing.pastLimit(e.clock.Now()))
	return !found
}

// reviewClose ends a wait of Close that has gone on for too long.
func (e *Engine) reviewClose(now, idleSince time.Time) {
	c := &e.closing
	switch {
	case !e.requests.idle():
		if read := e.collectives.interpreter.chunksRead(); read != c.chunksRead {
			c.chunksRead, c.peersMoved = read, now
		}
		if c.outOfTime(now, idleSince) {
			e.cutShort()
		}
	case now.Sub(c.began) > c.deliveryLimit:
		if rank, found := e.endpoint.Drain(c.pastLimit(now)); found {
			e.fail(&failure.Notice{Cause: failure.Silent, Rank: rank, Detail: "it did not acknowledge what was sent to it"})
		}
	}
}

// cutShort ends the operations for which Close has waited in vain. That fails the communicator, unless they are all
// unmatched receives. No peer knows of those, so Close goes on to deliver what this rank has sent, as if it had never posted them.
func (e *Engine) cutShort() {
	notice := &failure.Notice{Cause: failure.Closed, Rank: e.health.rank, Detail: "its own operations were unfinished"}
	if !e.requests.onlyUnmatchedReceives() {
		e.fail(notice)
		return
	}
	e.endpoint.CancelReceives()
	e.closing.cancelled = notice
	e.endAll(notice)
}
