package member

import "math/bits"

// This file decides which neighbours are told of a change at once. That bears only on speed,
// since the owner tells all neighbours of every change within a tick.
//
// News, such as a death or a decision's next phase, goes to all neighbours at once. A decision has few
// phases, but each takes a vote, a promise or an acceptance from every rank. So those are tallied up a
// binomial tree, in which a rank reports to its parent once it has heard from its children.
// A decision then costs each rank some log n messages, where flooding would cost the square of that.

// Clique is the size up to which all ranks watch each other. Every change is news to them, which saves hops.
const Clique = 9

// These stand in for the rank of a parent in the tree.
const (
	everyone = -1
	nobody   = -2
)

// gossip numbers the versions of the state.
type gossip struct {
	version  uint64 // the present one
	news     uint64 // the last that all neighbours should get at once
	report   uint64 // the last that reportTo should get at once
	reportTo int
}

// Version returns a number that rises whenever the state changes.
func (m *Machine) Version() uint64 { return m.version }

// Owed returns the version that a neighbour should be sent without waiting for a tick.
func (m *Machine) Owed(rank int) uint64 {
	if m.reportTo == rank || m.reportTo == everyone {
		return max(m.news, m.report)
	}
	return m.news
}

// announce makes a new version, which is owed to all neighbours.
func (m *Machine) announce() {
	m.version++
	m.news = m.version
}

// publish makes a new version after the facts have changed, and notes to whom it is owed.
func (m *Machine) publish(before *facts) {
	if m.Size <= Clique || m.isNews(before) {
		m.announce()
		return
	}
	m.version++
	if m.heardChildren(Agreement) || m.heardChildren(Repair) {
		m.report, m.reportTo = m.version, m.parent()
	}
}

func (m *Machine) isNews(before *facts) bool {
	for t := range m.logs {
		was, is := &before.logs[t], &m.logs[t]
		if was.progress() != is.progress() || was.no != is.no || was.accused != is.accused {
			return true
		}
	}
	switch {
	case m.dead != before.dead || m.excluded != before.excluded:
		return true
	case m.left == before.left:
		return false
	case m.Deciding() || m.left.Has(m.Rank) != before.left.Has(m.Rank):
		return true
	}
	// At the end of a job all ranks leave, and none waits to hear of it. So departures are news only when their number doubles.
	return bits.Len(uint(m.left.Count())) > bits.Len(uint(before.left.Count()))
}

// heardChildren reports whether this rank and its children in the tree have all taken the step that a decision is waiting for.
func (m *Machine) heardChildren(t Topic) bool {
	l := &m.logs[t]
	stepped := func(rank int) bool {
		switch {
		case l.proposed == l.ballot+1:
			return l.accepted.Has(rank)
		case l.ballot > 0:
			return l.promised.Has(rank)
		}
		return m.hasVoted(t, rank)
	}
	for distance := 1; m.Rank&distance == 0 && m.Rank+distance < m.Size; distance *= 2 {
		if child := m.Rank + distance; m.worthWaitingFor(child) && !stepped(child) {
			return false
		}
	}
	return l.voted != "" && (stepped(m.Rank) || !m.worthWaitingFor(m.Rank))
}

// parent returns whom this rank reports to. That is a lower rank if there is one, so reports end up with the leader.
func (m *Machine) parent() int {
	if usual := m.Rank & (m.Rank - 1); usual != m.Rank && m.worthWaitingFor(usual) {
		return usual
	}
	lowest := m.Rank
	for rank := range m.Watched() {
		if rank < lowest && m.worthWaitingFor(rank) {
			lowest = rank
		}
	}
	switch {
	case lowest < m.Rank:
		return lowest
	case m.leads():
		return nobody
	}
	return everyone
}
