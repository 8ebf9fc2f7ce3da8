package member

import (
	"iter"
	"slices"
)

// This file declares ranks dead, and keeps the two invariants in the package's comment.
//
// A rank keeps a lifeline to each neighbour: a connection whose orderly end shows that the rank's process has ended.
// The neighbour is then a witness, which may declare the rank dead. A rank can dismiss a witness by revoking the lifeline.

// Lifeline identifies a lifeline. The zero Lifeline stands for none.
type Lifeline struct {
	// Number rises with each lifeline that a process makes.
	Number uint64
	// Path is a digest of the connection's two addresses. It is the same at both ends, unless a proxy or NAT lies between them.
	Path uint64
}

// declareIfDead is the only place where a rank is declared dead. All other ranks learn it from this one's gossip.
//
// It keeps the first invariant by asking for evidence that only the end of the neighbour's process can produce.
// A proxy ends its connections in order too when it exits, so the lifeline must be direct.
func (m *Machine) declareIfDead(n *neighbour) {
	if m.SawDie(n.rank) && m.isDirect(n) && !m.Strict {
		m.dead = m.dead.With(n.rank)
	}
}

// SawDie reports whether a neighbour's lifeline has ended and its port has refused, with no goodbye before that.
// This is enough to fail a communicator. It takes the rank out of the majority only if the lifeline was direct.
func (m *Machine) SawDie(rank int) bool {
	n := m.find(rank)
	return n != nil && m.provesDeath(n) && !m.left.Has(rank)
}

// HungUp reports whether a neighbour's lifeline has reached an orderly end, which is half of the proof of its death.
func (m *Machine) HungUp(rank int) bool {
	n := m.find(rank)
	return n != nil && n.hungUp()
}

// hasConfirmedLifeline reports whether the neighbour has named its present lifeline in a message. A lifeline
// counts only from then on, because that message has brought all that the neighbour did before it had this witness.
func (n *neighbour) hasConfirmedLifeline() bool {
	return n.Theirs.Number != 0 && n.Theirs.Number == n.confirmed.Number
}

func (n *neighbour) hungUp() bool { return n.Ended && n.hasConfirmedLifeline() }

// hungUpAndRefused is the proof of a death. A firewall can forge the refusal, but not the orderly end.
// The refusal keeps a proxy that merely drops a connection from failing the job.
func (n *neighbour) hungUpAndRefused() bool { return n.hungUp() && n.Refused }

func (n *neighbour) seesSamePath() bool { return n.Theirs.Path == n.confirmed.Path }

// HasAllLifelines reports whether this rank and each one that it watches would see the other die.
func (m *Machine) HasAllLifelines() bool {
	return !slices.ContainsFunc(m.neighbours, func(n *neighbour) bool {
		return n.watched && (n.Own.Number == 0 || !n.hasConfirmedLifeline() || n.Ended)
	})
}

// witnessesKnow reports whether every neighbour that could declare this rank dead has heard of a ballot or a proposal.
//
// It keeps the second invariant: a rank makes no promise or acceptance until this is true. So whatever the rank
// has promised or accepted, each witness knows that ballot or proposal, and its news of the death carries them along.
func (m *Machine) witnessesKnow(t Topic, that progress) bool {
	if m.Strict {
		return true // no rank is ever declared dead
	}
	all := true
	for _, n := range m.neighbours {
		if m.isWitness(n) && n.knows[t].max(that) != n.knows[t] {
			n.blocksStep = true
			all = false
		}
	}
	return all
}

func (m *Machine) watchesOwnLifeline(n *neighbour) bool { return n.Own.Number != 0 && !m.Gone(n.rank) }

// ToRevoke yields the silent witnesses that keep this rank from its next step. The owner must revoke
// this rank's lifeline to each, and then call [Machine.Observe]. Other silent neighbours stay witnesses,
// so that they still learn of this rank's death when they wake from a long pause.
func (m *Machine) ToRevoke() iter.Seq[int] {
	return func(yield func(int) bool) {
		for _, n := range m.neighbours {
			if n.blocksStep && n.Own.Number != 0 && (m.Silent(n.rank) || m.Unresponsive(n.rank)) && !yield(n.rank) {
				return
			}
		}
	}
}
