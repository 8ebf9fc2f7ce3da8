package member

import "slices"

// Each decision is one run of Paxos, in which every rank is an acceptor and a learner. There are no requests and
// replies. A rank takes a step by adding itself to the set of promises or acceptances, and the gossip merges the sets.

// progress is how much of a log a rank has heard of.
type progress struct{ decided, ballot, proposed uint64 }

func (l *log) progress() progress { return progress{l.decided, l.ballot, l.proposed} }

func (p progress) max(other progress) progress {
	switch {
	case p.decided > other.decided:
		return p
	case p.decided < other.decided:
		return other
	}
	return progress{p.decided, max(p.ballot, other.ballot), max(p.proposed, other.proposed)}
}

// advance takes every step in the open decision that this rank can take.
func (m *Machine) advance(t Topic) {
	l := &m.logs[t]
	if l.voted == "" {
		return
	}
	// When all ranks have voted and none is accused, only one value is possible. So ballot 0 needs no leader and no promises.
	if l.ballot == 0 && l.proposed == 0 && l.accused == "" && l.voted.Count() == m.Size {
		m.proposeOwnValue(t, l.voted)
	}
	leads := (l.ballot > 0 || l.proposed == 0) && m.leads()
	if leads && !m.owns(l.ballot) {
		m.prepare(t)
	}
	m.promise(t)
	if leads && m.owns(l.ballot) {
		m.propose(t)
	}
	if l.proposed == l.ballot+1 { // or else a higher ballot has overtaken the proposal
		m.accept(t)
		m.learn(t)
	}
}

// prepare is phase 1a: the leader starts a ballot higher than any that it has heard of.
func (m *Machine) prepare(t Topic) {
	l := &m.logs[t]
	if m.now < m.nextBallot || l.ballot == 0 && m.participants(t) == "" {
		return
	}
	if l.ballot > 0 {
		m.nextBallot = m.now + m.Interval
	}
	size := uint64(m.Size)
	l.ballot = (l.ballot/size+1)*size + uint64(m.Rank)
	l.promised = ""
}

// promise is phase 1b. The promise travels with the highest proposal that this rank knows.
func (m *Machine) promise(t Topic) {
	l := &m.logs[t]
	if l.ballot > 0 && !l.promised.Has(m.Rank) && m.witnessesKnow(t, progress{decided: l.decided, ballot: l.ballot}) {
		l.promised = l.promised.With(m.Rank)
	}
}

// propose is phase 2a: once a quorum has promised, the leader repeats the highest proposal that it knows, or else makes its own.
func (m *Machine) propose(t Topic) {
	l := &m.logs[t]
	if l.proposed > l.ballot || !m.isQuorum(l.promised) {
		return
	}
	if l.proposed > 0 {
		l.proposed = l.ballot + 1
		l.accepted = ""
	} else if participants := m.participants(t); participants != "" {
		m.proposeOwnValue(t, participants)
	}
}

func (m *Machine) proposeOwnValue(t Topic, participants Set) {
	l := &m.logs[t]
	l.proposed = l.ballot + 1
	if t == Repair {
		l.proposal.Members = participants
	} else {
		l.proposal.Yes = !l.no && l.voted.Count() == m.Size
	}
}

// accept is phase 2b.
func (m *Machine) accept(t Topic) {
	l := &m.logs[t]
	if !l.accepted.Has(m.Rank) && m.witnessesKnow(t, l.progress()) {
		l.accepted = l.accepted.With(m.Rank)
	}
}

// learn makes the decision once a quorum has accepted the proposal, and opens the next one.
func (m *Machine) learn(t Topic) {
	l := &m.logs[t]
	if !m.isQuorum(l.accepted) {
		return
	}
	l.decided++
	if l.proposal.Yes {
		l.lastYes = l.decided
	}
	l.members = l.proposal.Members
	l.instance = instance{}
}

// majority reports whether some ranks are more than half of those that are not gone. Of exactly half,
// the side with the lowest such rank wins, unless the majority is strict.
func (m *Machine) majority(ranks Set) bool {
	electorate := m.Size
	if m.Founders > 0 && m.logs[Agreement].decided == 0 {
		electorate = m.Founders
	}
	if 2*ranks.Count() < electorate-m.left.Count()-m.dead.Count() {
		return false // this is the usual case, and needs no look at each rank
	}
	electors, inFavour, hasLowest := 0, 0, false
	for rank := range electorate {
		if m.Gone(rank) {
			continue
		}
		electors++
		if ranks.Has(rank) {
			inFavour++
			hasLowest = hasLowest || electors == 1
		}
	}
	return 2*inFavour > electors || 2*inFavour == electors && hasLowest && !m.Strict
}

func (m *Machine) owns(ballot uint64) bool {
	return ballot > 0 && ballot%uint64(m.Size) == uint64(m.Rank)
}

// leads reports whether this is the lowest rank that is worth waiting for. Ranks may differ on that, which only costs time.
func (m *Machine) leads() bool {
	for rank := range m.Rank {
		if m.worthWaitingFor(rank) {
			return false
		}
	}
	return !m.Evicted(m.Rank)
}

// participants returns the ranks by which a decision can be made now. It returns
// none while a rank that is worth waiting for has not voted, or if the voters are no quorum.
func (m *Machine) participants(t Topic) Set {
	for rank := range m.Size {
		if !m.hasVoted(t, rank) && m.worthWaitingFor(rank) {
			return ""
		}
	}
	voters := setWhere(m.Size, func(rank int) bool { return !m.Gone(rank) && !m.Evicted(rank) && m.hasVoted(t, rank) })
	if !m.isQuorum(voters) {
		return ""
	}
	for _, accused := range slices.Backward(slices.Collect(m.logs[t].accused.All())) {
		rest := setWhere(m.Size, func(rank int) bool { return voters.Has(rank) && rank != accused })
		if m.isQuorum(rest) {
			return rest
		}
	}
	return voters
}
