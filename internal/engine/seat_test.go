package engine

import (
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/journal"
)

func TestMovesThatAreSoonUndoneGrowRare(t *testing.T) {
	var s seat
	now := journal.Moment(time.Hour)
	movesIn := func(span, every time.Duration) (moves int) {
		for range span / every {
			if now += journal.Moment(every); s.mayMove(now) {
				moves++
			}
		}
		return moves
	}
	if moves := movesIn(10*time.Second, 100*time.Microsecond); moves < 10 || moves > 20 {
		t.Errorf("a rank that is always sent away moved %d times in 10 s, want about once a second", moves)
	}
	now += journal.Moment(time.Minute)
	if moves := movesIn(time.Second, 10*time.Millisecond); moves != 100 {
		t.Errorf("a rank that is sent away every 10 ms moved back %d times of 100", moves)
	}
}
