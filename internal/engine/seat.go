package engine

import (
	"math/rand/v2"
	"time"

	"github.com/tutti-ccl/tutti/internal/journal"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// A collective is as slow as the core with the most ranks on it, and the kernel can take tens of milliseconds
// to even out threads that keep yielding. So a waiting rank moves itself. It stays bound to no core.

// Home is a rank's place when more ranks than cores are dealt out evenly.
type Home struct {
	Core   int
	Others []int // the ranks that have the same
}

// seat is what a rank remembers of its place among the cores.
type seat struct {
	displaced int // waits in a row in which another thread wanted this core
	awake     int // waits since it slept

	movedAt journal.Moment
	rest    time.Duration // from then until it may move again
}

// yieldOrMove is the first yield of a rank that should have a core to itself. Two that the kernel has put on one
// take turns there, at ten times the latency, beside an idle core. Both notice at once, so chance picks which moves.
func (e *Engine) yieldOrMove() {
	const taken, enough, odds = 2 * time.Microsecond, 4, 4
	s, began := &e.seat, journal.Now()
	sys.Yield()
	if now := journal.Now(); time.Duration(now-began) < taken {
		s.displaced = 0
	} else if s.displaced++; s.displaced >= enough && rand.IntN(odds) == 0 && s.mayMove(now) {
		s.displaced = 0
		sys.LeaveCore()
	}
}

// headHome is called as a wait begins. It moves only a rank that has long done little but wait briefly:
// where ranks compute and sleep, the kernel knows better which core is free.
func (e *Engine) headHome() {
	const lookEvery = 16
	s, home := &e.seat, e.Patience.Home.Core
	if s.awake++; s.awake%lookEvery == 0 && sys.Core() != home && s.mayMove(journal.Now()) {
		sys.MoveTo(home)
	}
}

// mayMove makes moves ever rarer while they are soon undone, for the kernel knows of work that this rank does not.
func (s *seat) mayMove(now journal.Moment) bool {
	const briefest, longest = time.Millisecond, time.Second
	switch since := time.Duration(now - s.movedAt); {
	case since < s.rest:
		return false
	case since < 4*s.rest:
		s.rest = min(2*s.rest, longest)
	default:
		s.rest = briefest
	}
	s.movedAt = now
	return true
}

// linger lets the last rank to publish on a crowded core spin a little for the other cores' ranks. To
// yield would only run its neighbours, who wait for the same, and each switch costs microseconds.
func (e *Engine) linger(round uint64) {
	const mostSpins = 200
	for _, rank := range e.Patience.Home.Others {
		if e.Board.Published(rank, round, 0) == nil {
			return
		}
	}
	for rank, spins := 0, 0; rank < e.Size && spins < mostSpins; {
		if e.Board.Published(rank, round, 0) != nil {
			rank++
		} else {
			sys.Relax()
			spins++
		}
	}
}
