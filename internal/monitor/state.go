package monitor

import (
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// state is what ranks gossip beside membership. It only grows, and merging is
// indifferent to order and repetition, so a rank can always send just its latest.
type state struct {
	Detached   member.Set // ranks that could not map their host's memory
	Vanished   member.Set // ranks that are gone, and whose goodbye may have been lost
	Roll       rollCall
	Repairable bool // some rank has called Agree or Repair, here or on an ancestor
	Shortage   shortage
	Exclusion  exclusion
	Troubles   uint64          // rises every second while any rank suspects another
	Failure    *failure.Notice // the first that this rank heard of
}

// rollCall asks which ranks have reached the collective Seq.
type rollCall struct {
	Number, Seq       uint64
	Answered, Arrived member.Set
}

// shortage is the latest word of a rank that lacks the descriptors to make a child. It may be unable to reach the child's rendezvous.
type shortage struct {
	Number uint64
	Child  uint64 // as in Reliance
	Rank   int
	Detail string
}

func (s *state) Fields(c *wire.Codec) {
	for _, set := range []*member.Set{&s.Detached, &s.Vanished, &s.Roll.Answered, &s.Roll.Arrived} {
		set.Fields(c)
	}
	wire.Number(c, &s.Roll.Number)
	wire.Number(c, &s.Roll.Seq)
	c.Bool(&s.Repairable)
	wire.Number(c, &s.Troubles)
	wire.Number(c, &s.Exclusion.After)
	s.Exclusion.Ranks.Fields(c)
	wire.Number(c, &s.Shortage.Number)
	wire.Number(c, &s.Shortage.Child)
	wire.Number(c, &s.Shortage.Rank)
	c.String(&s.Shortage.Detail)
	wire.Optional(c, &s.Failure)
}

// merge takes in all of other but its failure, and reports whether s changed.
func (s *state) merge(other *state) bool {
	before := *s
	s.Detached, s.Vanished = s.Detached.Union(other.Detached), s.Vanished.Union(other.Vanished)
	s.Roll.merge(&other.Roll)
	s.Exclusion.merge(&other.Exclusion)
	s.Troubles = max(s.Troubles, other.Troubles)
	s.Repairable = s.Repairable || other.Repairable
	if other.Shortage.Number > s.Shortage.Number {
		s.Shortage = other.Shortage
	}
	return *s != before
}

// merge keeps the later roll call. Of two begun at once it keeps the one about
// the earlier collective, since the ranks missing there hold up both.
func (r *rollCall) merge(other *rollCall) {
	if other.Number > r.Number || other.Number == r.Number && other.Seq < r.Seq {
		if other.Seq != r.Seq {
			r.Arrived = ""
		}
		r.Number, r.Seq, r.Answered = other.Number, other.Seq, ""
	}
	if other.Seq == r.Seq {
		if r.Arrived = r.Arrived.Union(other.Arrived); other.Number == r.Number {
			r.Answered = r.Answered.Union(other.Answered)
		}
	}
}

// heartbeat is the one message between neighbours.
type heartbeat struct {
	member.Message
	State *state             // nil if it has not changed
	Calls []operation.Record // the sender's last collective, or all that it remembers
}

func (h *heartbeat) Fields(c *wire.Codec) {
	h.Message.Fields(c)
	wire.Optional(c, &h.State)
	wire.List(c, &h.Calls, wire.Record)
}
