package monitor

import (
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// The engine compares the signature on all data that it receives. That misses ranks which exchange nothing, such as two that
// each wait for the other. So a rank also sends its latest collective to its neighbours, within a tick, and they compare it with
// their own history. The neighbours connect all ranks, so if any two ranks differ, some two neighbours do.

// comparison is a neighbour's state in that check.
type comparison struct {
	calls        []operation.Record // from its latest message
	needsHistory bool               // the two ranks differ, and it takes this one's whole history to show where
}

// latestOf returns the number of the last of some collectives, or 0 if there are none.
func latestOf(calls []operation.Record) uint64 {
	if len(calls) == 0 {
		return 0
	}
	return calls[len(calls)-1].Seq
}

// keepCalls keeps the calls of a message, unless a later message has overtaken it on another connection. They are not sent again.
func (c *comparison) keepCalls(calls []operation.Record) {
	kept, come := latestOf(c.calls), latestOf(calls)
	if come > kept || come == kept && len(calls) > len(c.calls) {
		c.calls = calls
	}
}

// CheckMismatch compares calls without waiting for the next tick, and returns a mismatch if one is known.
func (m *Monitor) CheckMismatch() *failure.Notice {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.compareWithAll()
	m.sendToAllBehind()
	if f := m.state.Failure; f != nil && f.Cause == failure.Mismatched {
		return f
	}
	return nil
}

func (m *Monitor) compareWithAll() {
	for _, n := range m.neighbours {
		m.compareWith(n)
	}
}

// compareWith compares this rank's history with what a neighbour last sent, and fails the communicator if they differ.
func (m *Monitor) compareWith(n *neighbour) {
	difference, differs := m.History.Compare(n.calls)
	switch {
	case !differs || m.state.Failure != nil:
	case !difference.Earlier || len(n.calls) > 1:
		m.fail(failure.Mismatch(m.Rank, n.rank, difference))
	case !n.needsHistory:
		n.needsHistory = true
		m.send(n)
	}
}

// callsToShow returns how many collectives to show a neighbour. Usually one is enough, since its digest covers all before it.
func (m *Monitor) callsToShow(n *neighbour) int {
	switch {
	case n.needsHistory && m.state.Failure == nil:
		return operation.HistoryLength
	case m.departed(m.Rank) || m.departed(n.rank):
		// The neighbour will get no chance to ask for more, so it is shown all since the last call that both are known to have made.
		latest, theirs := m.History.Latest(), latestOf(n.calls)
		return operation.MaxLead + int(min(latest-min(latest, theirs), operation.HistoryLength))
	}
	return 1
}
