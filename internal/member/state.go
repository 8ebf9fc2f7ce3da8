package member

import (
	"cmp"
	"slices"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// Message is a heartbeat. It holds all that its sender knows, so any later one makes up for its loss.
type Message struct {
	Lifeline uint64 // the number of the one that the sender holds to the receiver, or 0
	Path     uint64 // its addresses, as the sender sees them
	state
}

// state only grows, and merging is indifferent to order and repetition. So
// whoever learns one fact from a rank also learns all that it knew before.
type state struct {
	facts
	doubts []doubt // by rank; replaced, never changed
}

type facts struct {
	left      Set // said goodbye
	dead      Set
	excluded  Set // by a Shrink
	repairing Set // have called for a repair, and so will vote in no more agreements
	polls     [topics]poll
}

// doubt counts what has been said of a rank's silence. A watcher makes it odd, and the rank itself even.
type doubt struct {
	rank  int
	count uint64
}

// poll is a series of decisions on one topic.
type poll struct {
	decided uint64 // how many there have been
	lastYes uint64 // the number of the last that was yes
	members Set    // of the last
	open
}

// open is the decision that is being made.
type open struct {
	voted   Set
	no      bool // someone voted so
	accused Set

	ballot   uint64 // the highest heard of; its leader is ballot % size
	promised Set    // for ballot
	proposed uint64 // one more than the ballot of the highest proposal heard of, or 0
	proposal Outcome
	accepted Set // that proposal
}

// Left returns the ranks that are known to have said goodbye.
func (s *state) Left() Set { return s.left }

func (s *state) merge(other *state) {
	s.left, s.dead, s.repairing = s.left.Union(other.left), s.dead.Union(other.dead), s.repairing.Union(other.repairing)
	s.excluded = s.excluded.Union(other.excluded)
	for t := range s.polls {
		if ours, theirs := &s.polls[t], &other.polls[t]; theirs.decided > ours.decided {
			*ours = *theirs
		} else if theirs.decided == ours.decided {
			ours.merge(&theirs.open)
		}
	}
}

func (o *open) merge(other *open) {
	o.voted, o.no, o.accused = o.voted.Union(other.voted), o.no || other.no, o.accused.Union(other.accused)
	if other.ballot > o.ballot {
		o.ballot, o.promised = other.ballot, other.promised
	} else if other.ballot == o.ballot {
		o.promised = o.promised.Union(other.promised)
	}
	if other.proposed > o.proposed {
		o.proposed, o.proposal, o.accepted = other.proposed, other.proposal, other.accepted
	} else if other.proposed == o.proposed {
		o.accepted = o.accepted.Union(other.accepted)
	}
}

func (s *state) findDoubt(rank int) (int, bool) {
	return slices.BinarySearchFunc(s.doubts, rank, func(d doubt, rank int) int { return cmp.Compare(d.rank, rank) })
}

func (s *state) doubtOf(rank int) uint64 {
	if i, found := s.findDoubt(rank); found {
		return s.doubts[i].count
	}
	return 0
}

func (s *state) setDoubt(d doubt) {
	i, found := s.findDoubt(d.rank)
	after := s.doubts[i:]
	if found {
		after = after[1:]
	}
	s.doubts = slices.Concat(s.doubts[:i], []doubt{d}, after)
}

func (s *state) suspected(rank int) bool { return s.doubtOf(rank)%2 == 1 }

// Fields implements wire.Message.
func (m *Message) Fields(c *wire.Codec) {
	wire.Number(c, &m.Lifeline)
	wire.Number(c, &m.Path)
	m.left.Fields(c)
	m.dead.Fields(c)
	m.excluded.Fields(c)
	m.repairing.Fields(c)
	wire.List(c, &m.doubts, func(c *wire.Codec, d *doubt) {
		wire.Number(c, &d.rank)
		wire.Number(c, &d.count)
	})
	for t := range m.polls {
		p := &m.polls[t]
		for _, number := range [...]*uint64{&p.decided, &p.lastYes, &p.ballot, &p.proposed} {
			wire.Number(c, number)
		}
		for _, set := range [...]*Set{&p.members, &p.voted, &p.accused, &p.promised, &p.proposal.Members, &p.accepted} {
			set.Fields(c)
		}
		c.Bool(&p.no)
		c.Bool(&p.proposal.Yes)
	}
}
