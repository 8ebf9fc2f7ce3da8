package member

import (
	"slices"
	"time"
)

// Topic is a series of decisions, numbered from 1.
type Topic int

// The topics.
const (
	Agreement Topic = iota // whether every rank voted yes
	Repair                 // who goes on; any other rank is evicted for good
	topics
)

// Outcome is a decision.
type Outcome struct {
	Yes     bool // of an Agreement
	Members Set  // of a Repair
}

// progress is how much of a poll a rank has heard of.
type progress struct{ decided, ballot, proposed uint64 }

func (p *poll) progress() progress { return progress{p.decided, p.ballot, p.proposed} }

func (p progress) max(other progress) progress {
	switch {
	case p.decided > other.decided:
		return p
	case p.decided < other.decided:
		return other
	}
	return progress{p.decided, max(p.ballot, other.ballot), max(p.proposed, other.proposed)}
}

// Vote casts this rank's vote in a decision, once it knows the one before. A
// Repair leaves out the highest rank that anyone accuses, if it can spare it.
func (m *Machine) Vote(now time.Duration, t Topic, number uint64, yes bool, accused Set) {
	defer m.begin(now)()
	if t == Repair {
		m.repairing = m.repairing.With(m.Rank)
	}
	if p := &m.polls[t]; p.decided+1 == number && !m.Evicted(m.Rank) {
		p.voted, p.no, p.accused = p.voted.With(m.Rank), p.no || !yes, p.accused.Union(accused)
	}
}

// Outcome returns this rank's latest decision, if it has been made. Others may
// be further on, but nothing later was yes, or kept this rank, without its vote.
func (m *Machine) Outcome(t Topic, number uint64) (outcome Outcome, decided bool) {
	p := &m.polls[t]
	return Outcome{Yes: p.lastYes == number, Members: p.members}, p.decided >= number
}

// Beyond reports whether any rank has moved on from a decision to the next.
func (m *Machine) Beyond(t Topic, number uint64) bool {
	p := &m.polls[t]
	return p.decided > number || p.decided == number && p.voted != ""
}

// Deciding reports whether any decision is open.
func (m *Machine) Deciding() bool {
	return m.polls[Agreement].voted != "" || m.polls[Repair].voted != ""
}

// Doomed reports whether the open Agreement has a vote against it.
func (m *Machine) Doomed() bool { return m.polls[Agreement].no }

// Absent returns the ranks that are not known to have voted in the open decision, or are out of reach.
func (m *Machine) Absent(t Topic) []int {
	return slices.Collect(where(m.Size, func(rank int) bool {
		return !m.Gone(rank) && (!m.came(t, rank) || m.Lost(rank))
	}))
}

// Evicted reports whether the others go on without a rank.
func (m *Machine) Evicted(rank int) bool {
	p := &m.polls[Repair]
	return p.decided > 0 && !p.members.Has(rank) || m.dead.Has(rank) || m.excluded.Has(rank)
}

// Repairing reports whether a rank has called for a repair.
func (m *Machine) Repairing(rank int) bool { return m.repairing.Has(rank) }

func (m *Machine) came(t Topic, rank int) bool {
	return m.polls[t].voted.Has(rank) || t == Agreement && m.repairing.Has(rank)
}

func (m *Machine) majority(ranks Set) bool {
	standing, among, lowest, electors := 0, 0, false, m.Size
	if m.Founders > 0 && m.polls[Agreement].decided == 0 {
		electors = m.Founders
	}
	if 2*ranks.Count() < electors-m.left.Count()-m.dead.Count() {
		return false // as it is on most ranks, without a look at each elector
	}
	for rank := range electors {
		if m.Gone(rank) {
			continue
		}
		if standing++; ranks.Has(rank) {
			among, lowest = among+1, lowest || standing == 1
		}
	}
	return 2*among > standing || 2*among == standing && lowest && !m.Strict
}

func (m *Machine) advance(t Topic) {
	p := &m.polls[t]
	if p.voted == "" {
		return
	}
	if p.ballot == 0 && p.proposed == 0 && p.accused == "" && p.voted.Count() == m.Size {
		p.propose(t, p.voted, m.Size)
	}
	leads := (p.ballot > 0 || p.proposed == 0) && m.leads()
	if leads && !m.owns(p.ballot) && m.now >= m.nextBallot && (p.ballot > 0 || m.present(t) != "") {
		if p.ballot > 0 {
			m.nextBallot = m.now + m.Interval
		}
		size := uint64(m.Size)
		p.ballot, p.promised = (p.ballot/size+1)*size+uint64(m.Rank), ""
	}
	if p.ballot > 0 && !p.promised.Has(m.Rank) && m.witnessesKnow(t, progress{p.decided, p.ballot, 0}) {
		p.promised = p.promised.With(m.Rank)
	}
	if leads && m.owns(p.ballot) && p.proposed <= p.ballot && m.isQuorum(p.promised) {
		if p.proposed > 0 {
			p.proposed, p.accepted = p.ballot+1, ""
		} else if present := m.present(t); present != "" {
			p.propose(t, present, m.Size)
		}
	}
	if p.proposed != p.ballot+1 {
		return
	}
	if !p.accepted.Has(m.Rank) && m.witnessesKnow(t, p.progress()) {
		p.accepted = p.accepted.With(m.Rank)
	}
	if m.isQuorum(p.accepted) {
		if p.decided++; p.proposal.Yes {
			p.lastYes = p.decided
		}
		p.members, p.open = p.proposal.Members, open{}
	}
}

func (p *poll) propose(t Topic, present Set, size int) {
	if p.proposed = p.ballot + 1; t == Repair {
		p.proposal.Members = present
	} else {
		p.proposal.Yes = !p.no && p.voted.Count() == size
	}
}

func (m *Machine) owns(ballot uint64) bool {
	return ballot > 0 && ballot%uint64(m.Size) == uint64(m.Rank)
}

// standing reports whether a rank is worth waiting for.
func (m *Machine) standing(rank int) bool { return !m.Gone(rank) && !m.Evicted(rank) && !m.Lost(rank) }

// leads reports whether this is the lowest rank that is standing.
func (m *Machine) leads() bool {
	for rank := range m.Rank {
		if m.standing(rank) {
			return false
		}
	}
	return !m.Evicted(m.Rank)
}

// present returns the ranks that a decision can now be made by: none while
// anyone is worth waiting for, or if they are too few.
func (m *Machine) present(t Topic) Set {
	for rank := range m.Size {
		if !m.came(t, rank) && m.standing(rank) {
			return ""
		}
	}
	present := setWhere(m.Size, func(rank int) bool { return !m.Gone(rank) && !m.Evicted(rank) && m.came(t, rank) })
	if !m.isQuorum(present) {
		return ""
	}
	for _, accused := range slices.Backward(slices.Collect(m.polls[t].accused.All())) {
		spared := setWhere(m.Size, func(rank int) bool { return present.Has(rank) && rank != accused })
		if m.isQuorum(spared) {
			return spared
		}
	}
	return present
}
