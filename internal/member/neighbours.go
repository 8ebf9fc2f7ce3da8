package member

import (
	"iter"
	"slices"
	"time"
)

// Ranks form a ring. Each watches those at a few distances on either side of it, and talks only to its neighbours.

// Contact is what a Machine's owner knows of a neighbour's process.
type Contact struct {
	// Quiet is the time since the neighbour was heard, without the time for which this process was paused.
	Quiet time.Duration
	// Refused says that the neighbour's port has refused a connection since then, or that a firewall claims so.
	Refused bool
	// Own is this rank's lifeline to the neighbour. It may become zero only once it has been revoked or reset.
	Own Lifeline
	// Theirs is the neighbour's lifeline to this rank. It is zero if that has been revoked or reset.
	Theirs Lifeline
	// Ended says that Theirs has reached an orderly end.
	Ended bool
}

// neighbour is a rank that this one watches, or has heard from.
type neighbour struct {
	Contact
	rank        int
	watched     bool
	saidGoodbye bool             // in a message of its own
	confirmed   Lifeline         // the latest of its lifelines that it has named in a message
	knows       [topics]progress // the most that its messages have shown
	blocksStep  bool             // this rank's next step in a decision waits for the neighbour to hear of it
}

// distances yields 1, 2, 3, 4, 8, 16, … So news takes log n hops, and the ranks of a [Clique] all watch each other.
func distances(size int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for distance := 1; distance < size; distance += max(1, distance&^3) {
			if !yield(distance) {
				return
			}
		}
	}
}

func (m *Machine) watchNeighbours() {
	for distance := range distances(m.Size) {
		m.neighbour((m.Rank + distance) % m.Size).watched = true
		m.neighbour((m.Rank - distance + m.Size) % m.Size).watched = true
	}
}

// replaceMissingNeighbours watches the next rank in place of each that is gone or suspected, which keeps the rest connected.
func (m *Machine) replaceMissingNeighbours() {
	if m.left == "" && m.dead == "" && m.suspicions == nil {
		return
	}
	for distance := range distances(m.Size) {
		for d := distance; d < m.Size; d++ {
			rank := (m.Rank + d) % m.Size
			if m.Gone(rank) || m.suspected(rank) {
				continue
			}
			if n := m.neighbour(rank); !n.watched {
				n.watched = true
				n.Quiet = 0
			}
			break
		}
	}
}

// Watched yields the ranks with which this one should keep in contact.
func (m *Machine) Watched() iter.Seq[int] {
	return func(yield func(int) bool) {
		for _, n := range m.neighbours {
			if n.watched && !m.Gone(n.rank) && !yield(n.rank) {
				return
			}
		}
	}
}

// DialsFirst reports whether it is for this rank to make the first connection to one that it watches. Of two ranks that
// watch each other from the start exactly one does, and among three or more each rank is dialed by some other.
func (m *Machine) DialsFirst(rank int) bool {
	ahead := (rank - m.Rank + m.Size) % m.Size
	behind := m.Size - ahead
	watched := slices.Collect(distances(m.Size))
	switch {
	case !slices.Contains(watched, behind):
		return true
	case !slices.Contains(watched, ahead):
		return false
	}
	return ahead < behind || ahead == behind && m.Rank < rank
}

// find returns a neighbour, or nil if the rank is none.
func (m *Machine) find(rank int) *neighbour {
	if i := slices.IndexFunc(m.neighbours, func(n *neighbour) bool { return n.rank == rank }); i >= 0 {
		return m.neighbours[i]
	}
	return nil
}

// neighbour makes a rank a neighbour, if it is not one yet.
func (m *Machine) neighbour(rank int) *neighbour {
	n := m.find(rank)
	if n == nil {
		n = &neighbour{rank: rank}
		m.neighbours = append(m.neighbours, n)
	}
	return n
}
