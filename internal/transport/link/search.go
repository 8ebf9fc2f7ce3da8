package link

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/transport"
)

// A link in use looks for a rail that has come back this many ticks after it connects, and then ever more rarely.
const firstRailSearch, rarestRailSearch = ticksToStall, 32 * ticksToStall

// search is one attempt, beside a link's connection, at a path that is better than that connection's.
type search struct {
	connection uint64 // the number of the one to replace
	minGrade   int
	cause      error // why the link moves, if it does
}

var errBetterRails = errors.New("there is a path on better rails")

// searches says when a link's next search is due. The link's lock guards it.
type searches struct {
	searching   bool
	connectedAt time.Time     // of the latest connection
	nextSearch  time.Duration // for better rails, after connectedAt
	searchEnded time.Time
}

// searchForRailsIfDue has the lower rank of the two look for better rails now and then. The times
// are by the clock, so that a search that fell due while the link was idle is made at its next use.
func (l *Link) searchForRailsIfDue() {
	isBest := l.stream != nil && l.route.grade == l.route.best
	if l.set.Rank > l.peer || isBest || l.searching || l.stalledTicks > 0 || l.set.Allowed(l.peer).Bypasses() == 0 {
		return
	}
	if age := time.Since(l.connectedAt); age >= l.nextSearch {
		l.nextSearch = age + min(age, l.lasted(rarestRailSearch))
		l.startSearch(l.route.grade+1, errBetterRails)
	}
}

// searchForDetour looks for rails that work while those of the link's stream are stalled.
func (l *Link) searchForDetour() {
	if !l.searching && time.Since(l.searchEnded) > l.set.Stall {
		l.startSearch(1, errStalled)
	}
}

func (l *Link) startSearch(minGrade int, cause error) {
	ctx, stop := context.WithCancel(l.set.life)
	l.stopDialing = stop
	l.searching = true
	s := &search{l.connections, minGrade, cause}
	l.set.running.Go(func() {
		defer stop()
		var err error
		if slices.ContainsFunc(l.set.providersFor(l.peer), transport.Provider.Ready) {
			err = l.attempt(ctx, s)
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		l.searching, l.searchEnded = false, time.Now()
		if err != nil && !l.over() {
			l.log(slog.LevelDebug, "tutti: a link found no better rails", "error", err)
		}
	})
}

// takes reports whether the link should give up its connection for what a search has found.
// A detour is of no use if it has the same rails, since those are then only congested.
func (l *Link) takes(s *search, found route) bool {
	switch {
	case !l.connected() || l.connections != s.connection || found.grade < s.minGrade:
		return false
	case errors.Is(s.cause, errStalled):
		return !found.equal(l.route) && l.streamIsStalled()
	}
	return true
}
