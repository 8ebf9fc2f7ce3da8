package monitor

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/sys"
)

// A tick does the work that may wait for an interval. One is scheduled only if there is such work:
//
//   - this rank has begun a collective, which its neighbours must compare with their own;
//   - the state has changed, and some neighbours were not owed the change at once;
//   - a decision is open, or a suspicion is fresh;
//   - a child has waited for its ranks for so long that their silence counts;
//   - the communicator is being created, or an ancestor has turned out to be repairable.
//
// A neighbour that is late needs no tick, because package liveness reports it at each of its own.

// startTicks schedules the first tick.
func (m *Monitor) startTicks() {
	m.tickScheduled.Store(true)
	m.timer = time.AfterFunc(m.interval, m.tick)
}

// scheduleTick makes sure that a tick comes within an interval. It takes no lock, so the engine can call it in passing.
func (m *Monitor) scheduleTick() {
	if m.tickScheduled.CompareAndSwap(false, true) {
		m.timer.Reset(m.interval)
	}
}

// awaitNextCall has this rank's next collective schedule a tick. That comes at once if the collective reinstates some ranks.
func (m *Monitor) awaitNextCall() {
	if m.excluded.Ranks == "" {
		m.History.OnNextAppend(m.scheduleTick)
		return
	}
	m.History.OnNextAppend(func() {
		m.tickScheduled.Store(true)
		m.timer.Reset(0)
	})
}

func (m *Monitor) tick() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed() {
		return
	}
	// These come before the work, so that whatever happens during it gets another tick.
	m.tickScheduled.Store(false)
	m.awaitNextCall()

	m.updateLimit()
	m.settleExclusion(false)
	for _, n := range m.neighbours {
		m.observe(n)
		m.timeCreation(n)
		m.judge(n)
	}
	m.machine.Tick(sys.Uptime())
	m.compareWithAll()
	m.afterEvent()
	m.sendToAllBehind()
	if !m.created() {
		m.scheduleTick()
	}
}
