package member

import (
	"slices"
	"time"
)

// Topic names a series of decisions, which are numbered from 1.
type Topic int

// The topics.
const (
	Agreement Topic = iota // decides whether every rank voted yes
	Repair                 // decides who goes on; any other rank is evicted for good
	topics
)

// Outcome is the result of a decision.
type Outcome struct {
	Yes     bool // for an Agreement
	Members Set  // for a Repair
}

// Vote casts this rank's vote in a decision. It has no effect unless that is the open one.
// A Repair leaves out the highest rank that any voter accuses, if the rest are still a quorum.
func (m *Machine) Vote(now time.Duration, t Topic, number uint64, yes bool, accused Set) {
	defer m.begin(now)()
	if t == Repair {
		m.repairing = m.repairing.With(m.Rank)
	}
	l := &m.logs[t]
	if l.decided+1 != number || m.Evicted(m.Rank) {
		return
	}
	l.voted = l.voted.With(m.Rank)
	l.no = l.no || !yes
	l.accused = l.accused.Union(accused)
}

// Outcome returns the result of the latest decision that this rank has asked for, if it has been made. The other
// ranks may have made later decisions, but none of those can have been yes, or have kept this rank, without its vote.
func (m *Machine) Outcome(t Topic, number uint64) (outcome Outcome, decided bool) {
	l := &m.logs[t]
	return Outcome{Yes: l.lastYes == number, Members: l.members}, l.decided >= number
}

// Beyond reports whether any rank has moved on from a decision to the next.
func (m *Machine) Beyond(t Topic, number uint64) bool {
	l := &m.logs[t]
	return l.decided > number || l.decided == number && l.voted != ""
}

// Deciding reports whether any rank has voted in a decision that has not been made.
func (m *Machine) Deciding() bool {
	return m.logs[Agreement].voted != "" || m.logs[Repair].voted != ""
}

// Vetoed reports whether the open Agreement has a vote against it, so that its outcome cannot be yes.
func (m *Machine) Vetoed() bool { return m.logs[Agreement].no }

// Absent returns the ranks that are not known to have voted in the open decision, or that are unresponsive.
func (m *Machine) Absent(t Topic) []int {
	return slices.Collect(where(m.Size, func(rank int) bool {
		return !m.Gone(rank) && (!m.hasVoted(t, rank) || m.Unresponsive(rank))
	}))
}

// Evicted reports whether the others go on without a rank.
func (m *Machine) Evicted(rank int) bool {
	l := &m.logs[Repair]
	return l.decided > 0 && !l.members.Has(rank) || m.dead.Has(rank) || m.excluded.Has(rank)
}

// Repairing reports whether a rank has called for a repair.
func (m *Machine) Repairing(rank int) bool { return m.repairing.Has(rank) }

// hasVoted reports whether a rank has voted in the open decision. A call for a repair counts as a no in every later Agreement.
func (m *Machine) hasVoted(t Topic, rank int) bool {
	return m.logs[t].voted.Has(rank) || t == Agreement && m.repairing.Has(rank)
}

// worthWaitingFor reports whether a rank may still take part in a decision soon.
func (m *Machine) worthWaitingFor(rank int) bool {
	return !m.Gone(rank) && !m.Evicted(rank) && !m.Unresponsive(rank)
}
