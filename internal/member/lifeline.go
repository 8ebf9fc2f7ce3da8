package member

import (
	"iter"
	"slices"
	"time"
)

// lifeline is what a rank knows of its lifelines to one neighbour. The package's comment
// says what they are for. Their dialer numbers them from 1, and 0 stands for none.
type lifeline struct {
	held            uint64 // the one that this rank holds, and has not revoked
	confirmed       uint64 // the latest that the neighbour has named in a message
	ended           uint64 // the last that this rank held, if it reached an orderly end
	path, theirPath uint64 // the addresses of the held one and the confirmed one, as each end sees them
	refused         bool   // the neighbour's port has refused a connection since its last message
	hinders         bool   // this rank's next step waits for the neighbour to hear of it
}

// DialsLifeline reports whether it is for this rank, and not the other, to dial the lifeline between the two.
func (m *Machine) DialsLifeline(rank int) bool {
	if own, theirs := dialsFirst(m.Rank, rank, m.Size), dialsFirst(rank, m.Rank, m.Size); own != theirs {
		return own
	}
	return m.Rank < rank
}

// LifelineOpened notes that this rank holds a new lifeline, in place of any earlier one.
// Path stands for the addresses of its two ends, and is the same at both unless something translates them.
func (m *Machine) LifelineOpened(rank int, number, path uint64) {
	n := m.neighbour(rank)
	n.held, n.path, n.ended = number, path, 0
}

// LifelineLost notes that the lifeline to a rank was reset, or that either end has revoked it.
func (m *Machine) LifelineLost(now time.Duration, rank int) {
	defer m.begin(now)()
	m.neighbour(rank).held = 0
}

// LifelineEnded notes that the lifeline to a rank has reached an orderly end, with no revocation before it.
func (m *Machine) LifelineEnded(now time.Duration, rank int) {
	defer m.begin(now)()
	n := m.neighbour(rank)
	n.held, n.ended = 0, n.held
	m.concludeDeath(n)
}

// Refused notes that a rank's port has refused a connection, or that a firewall says so.
func (m *Machine) Refused(now time.Duration, rank int) {
	defer m.begin(now)()
	n := m.neighbour(rank)
	n.refused = true
	m.concludeDeath(n)
}

// HungUp reports whether a rank's lifeline has reached an orderly end, which is half of the proof of its death.
func (m *Machine) HungUp(rank int) bool {
	n := m.find(rank)
	return n != nil && n.hungUp()
}

// SawDie reports whether a neighbour's lifeline has ended and its port has refused. If the lifeline was direct, it is dead.
func (m *Machine) SawDie(rank int) bool {
	n := m.find(rank)
	return n != nil && m.provesDeath(n) && !m.left.Has(rank)
}

func (n *neighbour) hungUp() bool { return n.ended != 0 && n.ended == n.confirmed }

func (n *neighbour) hungUpAndRefused() bool { return n.hungUp() && n.refused }

func (n *neighbour) seesSamePath() bool { return n.path == n.theirPath }

func (m *Machine) concludeDeath(n *neighbour) {
	if m.SawDie(n.rank) && !m.Strict && m.isDirect(n) {
		m.dead = m.dead.With(n.rank)
	}
	m.suspect(n)
}

// Acquainted reports whether this rank would know the death of any that it watches.
func (m *Machine) Acquainted() bool {
	return !slices.ContainsFunc(m.neighbours, func(n *neighbour) bool {
		return n.watched && (n.held == 0 || n.held != n.confirmed)
	})
}

// ToRevoke yields the silent neighbours that keep this rank from its next step. The owner must
// revoke each one's lifeline, and then call LifelineLost. Other silent neighbours keep their
// lifelines, so that a rank that is killed during a long pause is still known to be dead.
func (m *Machine) ToRevoke() iter.Seq[int] {
	return func(yield func(int) bool) {
		for _, n := range m.neighbours {
			if n.hinders && n.held != 0 && (m.Quiet(n.rank) || m.Lost(n.rank)) && !yield(n.rank) {
				return
			}
		}
	}
}

// witnessesKnow reports whether every neighbour that could declare this rank dead has heard that much.
func (m *Machine) witnessesKnow(t Topic, that progress) bool {
	if m.Strict {
		return true
	}
	all := true
	for _, n := range m.neighbours {
		if m.isWitness(n) && n.knows[t].max(that) != n.knows[t] {
			n.hinders, all = true, false
		}
	}
	return all
}

func (m *Machine) holdsLifeline(n *neighbour) bool { return n.held != 0 && !m.Gone(n.rank) }
