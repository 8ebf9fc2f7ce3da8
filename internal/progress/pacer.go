package progress

import "time"

// Pacer is the wait policy of a goroutine that is a progress thread for its whole life. Since no caller waits on that
// goroutine, it never spins: it yields its CPU for a while after its last work, and then it should [Sleep].
type Pacer struct {
	system          System
	goschedInterval time.Duration

	passAt    time.Time // when the last pass ended
	busyAt    time.Time // when the last pass that did real work ended
	goschedAt time.Time
}

// NewPacer returns a Pacer that keeps its thread from other goroutines for about goschedInterval at most.
// Making way for them wakes other threads, so it should be rare.
func NewPacer(system System, goschedInterval time.Duration) *Pacer {
	now := system.Now()
	return &Pacer{system: system, goschedInterval: goschedInterval, busyAt: now, goschedAt: now}
}

// EndPass is called after each pass over the work. It makes way for other goroutines if that is due, or if the
// pass woke a caller, who may be waiting for this very thread. It reports whether it made way.
func (p *Pacer) EndPass(wokeCaller bool) bool {
	p.passAt = p.system.Now()
	if !wokeCaller && p.passAt.Sub(p.goschedAt) <= p.goschedInterval {
		return false
	}
	p.system.Gosched()
	p.goschedAt = p.system.Now()
	return true
}

// Busy notes that the last pass did work of which more is likely to follow.
func (p *Pacer) Busy() { p.busyAt = p.passAt }

// Yield yields the CPU and reports true, unless the last busy pass was yieldTime ago or more. Then it is time to sleep.
func (p *Pacer) Yield(yieldTime time.Duration) bool {
	if p.passAt.Sub(p.busyAt) >= yieldTime {
		return false
	}
	p.system.Yield()
	return true
}
