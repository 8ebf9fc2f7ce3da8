package member

import (
	"cmp"
	"slices"
)

// Only a rank's neighbours can see that it is silent, so they gossip their suspicion, and the rank refutes it if it is
// alive, as in SWIM. A suspicion tells the others not to wait for a rank. It never takes the rank out of the majority.

// suspicion counts what has been said of a rank's silence. A neighbour that suspects the rank makes the count odd,
// and the rank refutes that by making it even. The highest count wins.
type suspicion struct {
	rank  int
	count uint64
}

// Silent reports whether a neighbour has not been heard for the silence limit.
func (m *Machine) Silent(rank int) bool {
	n := m.find(rank)
	return n != nil && n.Quiet > m.Silence+m.Interval // the silence began up to an interval after its last heartbeat
}

// Unresponsive reports whether a rank is not worth waiting for, though it may come back.
// Another rank's suspicion counts only once the suspect has had time to refute it.
func (m *Machine) Unresponsive(rank int) bool {
	return m.suspected(rank) && (m.SawDie(rank) || m.Silent(rank) || m.hadTimeToRefute(rank))
}

func (m *Machine) hadTimeToRefute(rank int) bool { return m.now-m.suspectedAt[rank] > 2*m.Interval }

func (m *Machine) suspect(rank int) {
	if !m.suspected(rank) && !m.Gone(rank) {
		m.noteSuspicion(suspicion{rank, m.suspicionCount(rank) + 1})
	}
}

// noteSuspicion records a higher count, and refutes a suspicion of this rank.
func (m *Machine) noteSuspicion(s suspicion) {
	if s.rank == m.Rank {
		s.count += s.count % 2
	}
	i, found := m.findSuspicion(s.rank)
	after := m.suspicions[i:]
	if found {
		after = after[1:]
	}
	m.suspicions = slices.Concat(m.suspicions[:i], []suspicion{s}, after)
	m.suspectedAt[s.rank] = m.now
	m.announce()
}

func (s *state) suspected(rank int) bool { return s.suspicionCount(rank)%2 == 1 }

func (s *state) suspicionCount(rank int) uint64 {
	if i, found := s.findSuspicion(rank); found {
		return s.suspicions[i].count
	}
	return 0
}

func (s *state) findSuspicion(rank int) (int, bool) {
	return slices.BinarySearchFunc(s.suspicions, rank, func(s suspicion, rank int) int { return cmp.Compare(s.rank, rank) })
}
