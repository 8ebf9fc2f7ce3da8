package progress

import (
	"math/rand/v2"
	"time"
)

// placement moves a waiting rank to a better CPU, and remembers its recent waits and moves.
//
// A collective is as slow as the CPU with the most ranks on it: one rank too many slows every call by a fifth or more.
// The kernel takes tens of milliseconds to even out threads that keep yielding, so ranks move themselves. A rank that
// should have a CPU to itself leaves one on which it keeps finding another. An oversubscribed rank goes to its
// preferred CPU once it has done little but wait for a while, and turns back if other work holds that CPU.
//
// A move narrows the thread's affinity for a moment and restores it, so no rank stays bound, and none leaves the CPUs
// that it was started on.
type placement struct {
	displaced int // waits in a row in which another thread wanted this CPU

	waits       int
	lookedAt    time.Time // when keepsWaiting last ran; zero after a sleep
	waitingFrom time.Time // when the present run of waits began

	movedAt time.Time
	backoff time.Duration // from movedAt until the rank may move again
}

// The bounds of the time between two moves. A rank whose moves are always undone wastes one a second.
const minBackoff, maxBackoff = time.Millisecond, time.Second

// yieldOrLeave is the first yield in a wait of a rank that should have a CPU to itself. Two such ranks that the kernel
// has put on one CPU take turns there, at ten times the latency, beside an idle CPU.
func (p *placement) yieldOrLeave(system System) {
	const (
		contended = 2 * time.Microsecond // a yield that takes this long has run another thread
		evidence  = 4                    // contended yields in a row that are no accident
		odds      = 4                    // both ranks notice at once, so chance picks the one that moves
	)
	began := system.Now()
	system.Yield()
	now := system.Now()
	if now.Sub(began) < contended {
		p.displaced = 0
		return
	}
	p.displaced++
	if p.displaced >= evidence && rand.IntN(odds) == 0 && p.mayMove(now) {
		p.displaced = 0
		system.LeaveCPU()
	}
}

// returnToPreferred is called as each wait of an oversubscribed rank begins.
func (p *placement) returnToPreferred(system System) {
	const waitsPerLook = 16 // a look reads the clock and makes a system call
	p.waits++
	if p.waits%waitsPerLook != 0 {
		return
	}
	now := system.Now()
	if !p.keepsWaiting(now) {
		return
	}
	from, preferred := system.CurrentCPU(), int(processPreference.cpu.Load())
	if from == preferred || !p.mayMove(now) {
		return
	}
	system.MoveToCPU(preferred)
	if cpuIsBusy(system) {
		system.MoveToCPU(from)
		p.backoff = maxBackoff
	}
}

// cpuIsBusy reports whether something keeps the current CPU for whole time slices, as no waiting rank does.
func cpuIsBusy(system System) bool {
	const tries, timeSlice = 4, time.Millisecond
	for range tries {
		began := system.Now()
		system.Yield()
		if system.Now().Sub(began) > timeSlice {
			return true
		}
	}
	return false
}

// slept ends the present run of waits.
func (p *placement) slept() { p.lookedAt = time.Time{} }

// keepsWaiting reports whether waits have followed each other closely for a while, with no sleep. Where ranks mostly
// compute or sleep, the kernel knows better which CPU is free.
func (p *placement) keepsWaiting(now time.Time) bool {
	const longestGap, enough = 10 * time.Millisecond, 2 * time.Millisecond
	if p.lookedAt.IsZero() || now.Sub(p.lookedAt) > longestGap {
		p.waitingFrom = now
	}
	p.lookedAt = now
	return now.Sub(p.waitingFrom) >= enough
}

// mayMove reports whether the rank may move now, and if so counts the move. Moves grow ever rarer while they are soon
// undone, because the kernel knows of work that this rank does not.
func (p *placement) mayMove(now time.Time) bool {
	switch since := now.Sub(p.movedAt); {
	case since < p.backoff:
		return false
	case since < 4*p.backoff:
		p.backoff = min(2*p.backoff, maxBackoff)
	default:
		p.backoff = minBackoff
	}
	p.movedAt = now
	return true
}
