package member

import "math/bits"

// Who is told what, and when, bears only on speed, since every tick tells all neighbours everything.
//
// News, such as a death or a decision's next stage, goes to all neighbours at once. A decision has a
// few stages, but a vote, a promise or an acceptance from every rank. So those are tallied up a
// binomial tree, in which a rank reports to its parent once it has heard its children.
// A decision then costs each rank some log n messages, where flooding would cost the square of that.

// Clique is the size up to which all ranks watch each other. Everything is news to them, which saves hops.
const Clique = 9

const (
	everyone = -1
	nobody   = -2
)

// spreading holds versions of the state.
type spreading struct {
	version  uint64 // the present one
	news     uint64 // the last that all neighbours should have
	report   uint64 // the last that reportTo should have
	reportTo int
}

// Version changes with the state.
func (m *Machine) Version() uint64 { return m.version }

// Owed returns the version that a neighbour should be sent without waiting for a tick.
func (m *Machine) Owed(rank int) uint64 {
	if m.reportTo == rank || m.reportTo == everyone {
		return max(m.news, m.report)
	}
	return m.news
}

func (m *Machine) announce() {
	m.version++
	m.news = m.version
}

// spread notes that the facts have changed.
func (m *Machine) spread(before *facts) {
	if m.Size <= Clique || m.isNews(before) {
		m.announce()
		return
	}
	if m.version++; m.heardChildren(Agreement) || m.heardChildren(Repair) {
		m.report, m.reportTo = m.version, m.parent()
	}
}

func (m *Machine) isNews(before *facts) bool {
	for t := range m.polls {
		was, is := &before.polls[t], &m.polls[t]
		if was.progress() != is.progress() || was.no != is.no || was.accused != is.accused {
			return true
		}
	}
	if m.dead != before.dead || m.excluded != before.excluded {
		return true
	}
	if m.left == before.left {
		return false
	}
	// At the end of a job all ranks leave, and none waits to hear of it. So departures are news only when their number doubles.
	return m.Deciding() || m.left.Has(m.Rank) != before.left.Has(m.Rank) || bits.Len(uint(m.left.Count())) > bits.Len(uint(before.left.Count()))
}

// heardChildren reports whether this rank and its children have all taken the step that a decision is waiting for.
func (m *Machine) heardChildren(t Topic) bool {
	p := &m.polls[t]
	stepped := func(rank int) bool {
		switch {
		case p.proposed == p.ballot+1:
			return p.accepted.Has(rank)
		case p.ballot > 0:
			return p.promised.Has(rank)
		}
		return m.came(t, rank)
	}
	for distance := 1; m.Rank&distance == 0 && m.Rank+distance < m.Size; distance *= 2 {
		if child := m.Rank + distance; m.standing(child) && !stepped(child) {
			return false
		}
	}
	return p.voted != "" && (stepped(m.Rank) || !m.standing(m.Rank))
}

// parent is always a lower rank, so reports end up with the leader.
func (m *Machine) parent() int {
	if own := m.Rank & (m.Rank - 1); own != m.Rank && m.standing(own) {
		return own
	}
	lowest := m.Rank
	for rank := range m.Watched() {
		if rank < lowest && m.standing(rank) {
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
