package engine

import (
	"math/rand/v2"
	"time"

	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// A collective is as slow as the core with the most ranks on it, and the kernel can take tens of milliseconds
// to even out threads that keep yielding. So a waiting rank moves itself. It stays bound to no core.

// placement is what a rank remembers of its waits and moves.
type placement struct {
	displaced int // waits in a row in which another thread wanted this core

	waits              int
	lookedAt, busyFrom recorder.Timestamp

	movedAt recorder.Timestamp
	rest    time.Duration // from then until it may move again
}

const briefestRest, longestRest = time.Millisecond, time.Second

// yieldOrMove is the first yield of a rank that should have a core to itself. Two that the kernel has put on one
// take turns there, at ten times the latency, beside an idle core. Both notice at once, so chance picks which moves.
func (e *Engine) yieldOrMove() {
	const taken, enough, odds = 2 * time.Microsecond, 4, 4
	s, began := &e.placement, recorder.Now()
	sys.Yield()
	if now := recorder.Now(); time.Duration(now-began) < taken {
		s.displaced = 0
	} else if s.displaced++; s.displaced >= enough && rand.IntN(odds) == 0 && s.mayMove(now) {
		s.displaced = 0
		sys.LeaveCore()
	}
}

// headHome is called as a wait begins.
func (e *Engine) headHome() {
	const lookEvery = 16
	s := &e.placement
	if s.waits++; s.waits%lookEvery != 0 {
		return
	}
	now, home := recorder.Now(), int(processHomes.core.Load())
	if !s.keepsWaiting(now) {
		return
	}
	if from := sys.Core(); from != home && s.mayMove(now) {
		if sys.MoveTo(home); coreIsHogged() {
			sys.MoveTo(from)
			s.rest = longestRest
		}
	}
}

// coreIsHogged reports whether something on this core keeps it for whole time slices, as no waiting rank does.
func coreIsHogged() bool {
	const tries, slice = 4, time.Millisecond
	for range tries {
		began := recorder.Now()
		if sys.Yield(); time.Duration(recorder.Now()-began) > slice {
			return true
		}
	}
	return false
}

// keepsWaiting reports whether waits have come thick and fast for a while, with no sleep. Where
// ranks mostly compute or sleep, the kernel knows better which core is free.
func (s *placement) keepsWaiting(now recorder.Timestamp) bool {
	const longestGap, enough = 10 * time.Millisecond, 2 * time.Millisecond
	if s.lookedAt == 0 || time.Duration(now-s.lookedAt) > longestGap {
		s.busyFrom = now
	}
	s.lookedAt = now
	return time.Duration(now-s.busyFrom) >= enough
}

// mayMove makes moves ever rarer while they are soon undone, for the kernel knows of work that this rank does not.
func (s *placement) mayMove(now recorder.Timestamp) bool {
	switch since := time.Duration(now - s.movedAt); {
	case since < s.rest:
		return false
	case since < 4*s.rest:
		s.rest = min(2*s.rest, longestRest)
	default:
		s.rest = briefestRest
	}
	s.movedAt = now
	return true
}

// linger lets the last rank to publish on a crowded core spin a little for the other cores' ranks. To
// yield would only run its neighbours, who wait for the same, and each switch costs microseconds.
func (e *Engine) linger(round uint64) {
	const mostSpins = 100
	for _, rank := range e.Patience.Home.Sharers {
		if e.Staging.Published(rank, round, 0) == nil {
			return
		}
	}
	for rank, spins := 0, 0; rank < e.Size && spins < mostSpins; {
		if e.Staging.Published(rank, round, 0) != nil {
			rank++
		} else {
			sys.Relax()
			spins++
		}
	}
}
