package member

import "github.com/tutti-ccl/tutti/internal/wire"

// Message is what a rank sends to a neighbour. It holds all that its sender knows, so any later one makes up for its loss.
type Message struct {
	Lifeline Lifeline // the sender's lifeline to the receiver, as the sender sees it
	state
}

// state is what ranks gossip. It only grows, and merging is indifferent to order and repetition.
// So whoever learns one fact from a rank also learns all that the rank knew before.
type state struct {
	facts
	suspicions []suspicion // sorted by rank; messages share the slice, so it is replaced and never changed
}

// facts is the part of the state that can be compared with ==.
type facts struct {
	left      Set // the ranks that have said goodbye
	dead      Set // the ranks that a witness has declared dead
	excluded  Set // the ranks that a Shrink has left out
	repairing Set // the ranks that have called for a repair, and so will vote in no more agreements
	logs      [topics]log
}

// log is the series of decisions on one topic. It keeps only as much of the past as a rank that lags can need.
type log struct {
	decided uint64 // how many decisions there have been
	lastYes uint64 // the number of the last one whose outcome was yes
	members Set    // the outcome of the last one, for a repair
	instance
}

// instance is the run of Paxos for the decision that is open.
type instance struct {
	voted   Set  // the ranks whose programs have asked for this decision
	no      bool // one of them voted no
	accused Set  // the ranks that a voter could not reach, one of which a repair leaves out

	ballot   uint64  // the highest that this rank has heard of; its leader is ballot % size
	promised Set     // the ranks that have promised that ballot
	proposed uint64  // one more than the ballot of the highest proposal heard of, or 0 if there is none
	proposal Outcome // the value of that proposal
	accepted Set     // the ranks that have accepted it
}

// Left returns the ranks that are known to have said goodbye.
func (s *state) Left() Set { return s.left }

// merge takes in another rank's facts.
func (s *state) merge(other *state) {
	s.left = s.left.Union(other.left)
	s.dead = s.dead.Union(other.dead)
	s.repairing = s.repairing.Union(other.repairing)
	s.excluded = s.excluded.Union(other.excluded)
	for t := range s.logs {
		ours, theirs := &s.logs[t], &other.logs[t]
		if theirs.decided > ours.decided {
			*ours = *theirs
		} else if theirs.decided == ours.decided {
			ours.merge(&theirs.instance)
		}
	}
}

// merge keeps the higher ballot and the higher proposal. That drops the promises and acceptances of lower ones, for good.
func (i *instance) merge(other *instance) {
	i.voted = i.voted.Union(other.voted)
	i.no = i.no || other.no
	i.accused = i.accused.Union(other.accused)
	if other.ballot > i.ballot {
		i.ballot, i.promised = other.ballot, other.promised
	} else if other.ballot == i.ballot {
		i.promised = i.promised.Union(other.promised)
	}
	if other.proposed > i.proposed {
		i.proposed, i.proposal, i.accepted = other.proposed, other.proposal, other.accepted
	} else if other.proposed == i.proposed {
		i.accepted = i.accepted.Union(other.accepted)
	}
}

// Fields implements wire.Message.
func (m *Message) Fields(c *wire.Codec) {
	wire.Number(c, &m.Lifeline.Number)
	wire.Number(c, &m.Lifeline.Path)
	m.left.Fields(c)
	m.dead.Fields(c)
	m.excluded.Fields(c)
	m.repairing.Fields(c)
	wire.List(c, &m.suspicions, func(c *wire.Codec, s *suspicion) {
		wire.Number(c, &s.rank)
		wire.Number(c, &s.count)
	})
	for t := range m.logs {
		l := &m.logs[t]
		for _, number := range [...]*uint64{&l.decided, &l.lastYes, &l.ballot, &l.proposed} {
			wire.Number(c, number)
		}
		for _, set := range [...]*Set{&l.members, &l.voted, &l.accused, &l.promised, &l.proposal.Members, &l.accepted} {
			set.Fields(c)
		}
		c.Bool(&l.no)
		c.Bool(&l.proposal.Yes)
	}
}
