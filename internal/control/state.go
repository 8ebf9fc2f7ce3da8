package control

import (
	"iter"
	"math/bits"

	"github.com/tutti-ccl/tutti/internal/call"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// rankSet has a bit for each rank. Its length grows as needed.
type rankSet []byte

func (s rankSet) has(rank int) bool { return rank/8 < len(s) && s[rank/8]>>(rank%8)&1 != 0 }

func (s *rankSet) grow(bytes int) { *s = append(*s, make(rankSet, max(bytes-len(*s), 0))...) }

func (s *rankSet) add(rank int) {
	s.grow(rank/8 + 1)
	(*s)[rank/8] |= 1 << (rank % 8)
}

// join adds other's ranks, and reports whether any was new.
func (s *rankSet) join(other rankSet) (grew bool) {
	s.grow(len(other))
	for i, b := range other {
		grew = grew || b&^(*s)[i] != 0
		(*s)[i] |= b
	}
	return grew
}

func (s rankSet) count() (n int) {
	for _, b := range s {
		n += bits.OnesCount8(b)
	}
	return n
}

// outside yields the ranks below size that are not in s.
func (s rankSet) outside(size int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for rank := range size {
			if !s.has(rank) && !yield(rank) {
				return
			}
		}
	}
}

// state is what ranks gossip. It only grows, and merging is indifferent to order
// and repetition, so a rank can always send just its latest state.
type state struct {
	Ready    rankSet // ranks that have done their part of Init
	Detached rankSet // ready ranks that could not map their host's memory
	Departed rankSet // ranks that have closed
	Roll     rollCall
	Failure  *failure.Notice // the first that this rank heard of
}

// rollCall asks which ranks have reached the collective Seq.
type rollCall struct {
	Number, Seq       uint64
	Answered, Arrived rankSet
}

func (s *state) Fields(c *wire.Codec) {
	for _, set := range []*rankSet{&s.Ready, &s.Detached, &s.Departed, &s.Roll.Answered, &s.Roll.Arrived} {
		c.Bytes((*[]byte)(set))
	}
	wire.Number(c, &s.Roll.Number)
	wire.Number(c, &s.Roll.Seq)
	wire.Optional(c, &s.Failure)
}

// merge takes in all of other but its failure, and reports whether s changed.
func (s *state) merge(other *state) bool {
	ready, detached, departed := s.Ready.join(other.Ready), s.Detached.join(other.Detached), s.Departed.join(other.Departed)
	return s.Roll.merge(&other.Roll) || ready || detached || departed
}

// merge keeps the later roll call. Of two begun at once it keeps the one about
// the earlier collective, since the ranks missing there hold up both.
func (r *rollCall) merge(other *rollCall) (changed bool) {
	if other.Number > r.Number || other.Number == r.Number && other.Seq < r.Seq {
		if other.Seq != r.Seq {
			r.Arrived = nil
		}
		r.Number, r.Seq, r.Answered, changed = other.Number, other.Seq, nil, true
	}
	if other.Seq == r.Seq {
		changed = r.Arrived.join(other.Arrived) || changed
		changed = other.Number == r.Number && r.Answered.join(other.Answered) || changed
	}
	return changed
}

// heartbeat is the one message between a watcher and the rank that it watches, in both directions.
type heartbeat struct {
	State *state        // nil if it has not changed
	Calls []call.Record // the sender's last collective, or all that it remembers
}

func (h *heartbeat) Fields(c *wire.Codec) {
	wire.Optional(c, &h.State)
	wire.List(c, &h.Calls, wire.Record)
}
