package monitor

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// goodbyeLimit bounds the wait for neighbours to answer a goodbye.
const goodbyeLimit = time.Second

// Leave says goodbye, so that the others decide without this rank. The Monitor still has to be closed.
func (m *Monitor) Leave() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.leave()
	m.flush(flushLimit)
}

func (m *Monitor) leave() {
	m.settleExclusion(true)
	m.machine.Leave(sys.Uptime())
	m.afterEvent()
}

// Close says goodbye, and stops. The neighbours' answers may still bring a failure, which [Monitor.Failure] then returns.
//
// If an evicted rank may yet come to ask for its fate, Close leaves the Endpoint as a tombstone
// that tells it, and reports true. The caller must close the Endpoint when that is no longer wanted.
func (m *Monitor) Close() (tombstone bool) {
	defer m.background.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.listener = nil
	m.compareWithAll()
	m.leave()
	limit := min(m.Limits.Suspicion, goodbyeLimit)
	m.flush(limit)
	if m.state.Failure != nil {
		limit = flushLimit
	}
	m.awaitConnected(limit, m.isDoneWithGoodbye)
	m.flush(flushLimit)

	m.stop()
	m.timer.Stop()
	m.own().closed.Store(true)
	if !m.hasEvictedLivingRank() {
		m.Endpoint.Close()
		return false
	}
	notice := message{Message: m.machine.Message(m.Rank), State: m.state, Final: true} // it names no lifeline, so it suits any rank
	m.Endpoint.LeaveTombstone(wire.Encode(&notice))
	return true
}

// isDoneWithGoodbye reports whether a neighbour has answered this rank's goodbye, or is not expected to.
func (m *Monitor) isDoneWithGoodbye(n *neighbour) bool {
	f := m.state.Failure
	return n.knowsDeparture || m.machine.Unresponsive(n.rank) || f != nil && f.Cause == failure.Silent && f.Rank == n.rank
}

func (m *Monitor) hasEvictedLivingRank() bool {
	for rank := range m.size() {
		if rank != m.Rank && m.machine.Evicted(rank) && !m.machine.Gone(rank) {
			return true
		}
	}
	return false
}
