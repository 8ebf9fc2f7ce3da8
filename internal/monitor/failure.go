package monitor

import "github.com/tutti-ccl/tutti/internal/failure"

// fail records the communicator's failure, unless it has one. The listener hears of it only once the neighbours
// have, because a program may well exit on the news, and its rank would then be blamed in the culprit's place.
func (m *Monitor) fail(notice *failure.Notice) {
	if m.state.Failure != nil || m.closed() {
		return
	}
	m.state.Failure = notice
	m.settleExclusion(true)
	m.updateLimit()
	m.changed()
	m.background.Go(func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.flush(flushLimit)
		if m.listener != nil {
			m.listener.Fail(notice)
		}
	})
}

// Broadcast tells all ranks of a failure, unless one is known already.
func (m *Monitor) Broadcast(notice *failure.Notice) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fail(notice)
	m.flush(flushLimit)
}

// Failure returns the first failure known here, or nil.
func (m *Monitor) Failure() *failure.Notice {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.state.Failure
}

// Subscribe tells a listener all that is known, and from then on all that is learnt.
func (m *Monitor) Subscribe(listener Listener) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.listener = listener
	if m.state.Failure != nil {
		listener.Fail(m.state.Failure)
	}
	m.reportDepartures()
}

// reportDepartures tells the listener of the ranks that have closed since it was last told.
func (m *Monitor) reportDepartures() {
	departed := m.machine.Left().Union(m.state.Vanished)
	if m.listener == nil || m.state.Failure != nil || m.departures == departed {
		return
	}
	for rank := range m.departures.Outside(m.size()) {
		if departed.Has(rank) {
			m.listener.Departed(rank)
		}
	}
	m.departures = departed
}
