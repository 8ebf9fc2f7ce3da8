package engine

import (
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/recorder"
)

func TestMovesThatAreSoonUndoneGrowRare(t *testing.T) {
	var s placement
	now := recorder.Timestamp(time.Hour)
	movesIn := func(span, every time.Duration) (moves int) {
		for range span / every {
			if now += recorder.Timestamp(every); s.mayMove(now) {
				moves++
			}
		}
		return moves
	}
	if moves := movesIn(10*time.Second, 100*time.Microsecond); moves < 10 || moves > 20 {
		t.Errorf("a rank that is always sent away moved %d times in 10 s, want about once a second", moves)
	}
	now += recorder.Timestamp(time.Minute)
	if moves := movesIn(time.Second, 10*time.Millisecond); moves != 100 {
		t.Errorf("a rank that is sent away every 10 ms moved back %d times of 100", moves)
	}
}

func TestARankThatMostlyComputesStaysWhereItIs(t *testing.T) {
	var s placement
	now := recorder.Timestamp(time.Hour)
	after := func(d time.Duration) bool {
		now += recorder.Timestamp(d)
		return s.keepsWaiting(now)
	}
	for range 5 {
		if after(20*time.Millisecond) || after(time.Millisecond) {
			t.Fatal("a millisecond of waits between long computations counts as waiting")
		}
	}
	if !after(time.Millisecond) {
		t.Error("two milliseconds of waits do not")
	}
}

func TestAProcessKeepsToTheHomeOfItsLargestCommunicator(t *testing.T) {
	var h homes
	world, part, twin := &Home{Core: 1, Among: 6}, &Home{Core: 2, Among: 3}, &Home{Core: 3, Among: 6}
	for i, step := range []struct {
		do   func(*Home)
		home *Home
		want int64
	}{{h.add, part, 2}, {h.add, world, 1}, {h.add, twin, 1}, {h.remove, nil, 1}, {h.remove, world, 3}, {h.remove, twin, 2}} {
		if step.do(step.home); h.core.Load() != step.want {
			t.Errorf("after step %d the home is core %d, want %d", i, h.core.Load(), step.want)
		}
	}
}
