package progress

import (
	"testing"
	"time"
)

func TestMovesThatAreSoonUndoneGrowRare(t *testing.T) {
	var p placement
	now := time.Unix(0, 0)
	movesIn := func(span, every time.Duration) (moves int) {
		for range span / every {
			now = now.Add(every)
			if p.mayMove(now) {
				moves++
			}
		}
		return moves
	}
	if moves := movesIn(10*time.Second, 100*time.Microsecond); moves < 10 || moves > 20 {
		t.Errorf("a rank that is always sent away moved %d times in 10 s, want about once a second", moves)
	}
	now = now.Add(time.Minute)
	if moves := movesIn(time.Second, 10*time.Millisecond); moves != 100 {
		t.Errorf("a rank that is sent away every 10 ms moved back %d times of 100", moves)
	}
}

func TestARankThatMostlyComputesStaysWhereItIs(t *testing.T) {
	var p placement
	now := time.Unix(0, 0)
	after := func(d time.Duration) bool {
		now = now.Add(d)
		return p.keepsWaiting(now)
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

func TestAProcessKeepsToThePreferredCPUOfItsLargestCommunicator(t *testing.T) {
	var p preference
	world, part, twin := &PreferredCPU{CPU: 1, Among: 6}, &PreferredCPU{CPU: 2, Among: 3}, &PreferredCPU{CPU: 3, Among: 6}
	for i, step := range []struct {
		do        func(*PreferredCPU)
		preferred *PreferredCPU
		want      int64
	}{{p.add, part, 2}, {p.add, world, 1}, {p.add, twin, 1}, {p.remove, nil, 1}, {p.remove, world, 3}, {p.remove, twin, 2}} {
		step.do(step.preferred)
		if p.cpu.Load() != step.want {
			t.Errorf("after step %d the preferred CPU is %d, want %d", i, p.cpu.Load(), step.want)
		}
	}
}
