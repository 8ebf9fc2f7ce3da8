package monitor

import (
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// state is what ranks gossip beside the agreement protocol. It only grows, and merging is
// indifferent to order and repetition, so a rank can always send just its latest.
type state struct {
	Failure    *failure.Notice // the first that this rank heard of
	Detached   member.Set      // the ranks that could not map their host's shared memory
	Vanished   member.Set      // the ranks that are gone, and whose goodbye may have been lost
	Repairable bool            // some rank has called Agree or Repair, here or on an ancestor
	Suspicions uint64          // rises every second while any rank suspects another
	Query      stragglerQuery
	Shortage   shortage
	Exclusion  exclusion
}

// Fields implements wire.Message.
func (s *state) Fields(c *wire.Codec) {
	for _, set := range []*member.Set{&s.Detached, &s.Vanished, &s.Query.Answered, &s.Query.Arrived, &s.Exclusion.Ranks} {
		set.Fields(c)
	}
	for _, number := range []*uint64{&s.Suspicions, &s.Query.Number, &s.Query.Seq, &s.Exclusion.After, &s.Shortage.Number, &s.Shortage.Child} {
		wire.Number(c, number)
	}
	c.Bool(&s.Repairable)
	wire.Number(c, &s.Shortage.Rank)
	c.String(&s.Shortage.Detail)
	wire.Optional(c, &s.Failure)
}

// merge takes in all of another rank's state but its failure, and reports whether s changed.
func (s *state) merge(other *state) bool {
	before := *s
	s.Detached = s.Detached.Union(other.Detached)
	s.Vanished = s.Vanished.Union(other.Vanished)
	s.Repairable = s.Repairable || other.Repairable
	s.Suspicions = max(s.Suspicions, other.Suspicions)
	s.Query.merge(&other.Query)
	s.Exclusion.merge(&other.Exclusion)
	if other.Shortage.Number > s.Shortage.Number {
		s.Shortage = other.Shortage
	}
	return *s != before
}
