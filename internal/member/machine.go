package member

import "time"

// Config describes a rank to its Machine.
type Config struct {
	Rank, Size int
	// Silence is the silence limit. The owner may change it between events.
	Silence time.Duration
	// Interval is the time between heartbeats, and between ticks.
	Interval time.Duration
	// Founders, unless it is 0, limits the electorate of the first agreement to that many of the first ranks.
	// When a communicator grows, newcomers that fall silent then cannot leave the old members in doubt.
	Founders int
	// Strict counts the dead in every majority, and breaks no tie. It is the same on every rank.
	Strict bool
}

// Machine is one rank's part in the protocol. It is not safe for concurrent use.
// Times are positive, and come from a clock that runs on while the process is stopped.
type Machine struct {
	Config
	state
	gossip
	now         time.Duration // of the latest event
	nextBallot  time.Duration // the earliest time for this rank's next ballot, so that rival leaders let each other finish
	neighbours  []*neighbour
	suspectedAt map[int]time.Duration // when this rank first heard of each rank's present suspicion

	// These rules are fields, so that a test can plant a fault in each and see the simulator catch it.
	isQuorum    func(Set) bool
	provesDeath func(*neighbour) bool
	isDirect    func(*neighbour) bool
	isWitness   func(*neighbour) bool
}

// New returns the machine of a rank that has heard nothing yet.
func New(config Config, now time.Duration) *Machine {
	m := &Machine{Config: config, gossip: gossip{version: 1, news: 1}, now: now, suspectedAt: make(map[int]time.Duration)}
	m.isQuorum = m.majority
	m.provesDeath = (*neighbour).hungUpAndRefused
	m.isDirect = (*neighbour).seesSamePath
	m.isWitness = m.watchesOwnLifeline
	m.watchNeighbours()
	return m
}

// Message returns what to send to a neighbour.
func (m *Machine) Message(to int) Message {
	return Message{Lifeline: m.neighbour(to).Own, state: m.state}
}

// Receive takes in a neighbour's message. It reports whether that is the neighbour's goodbye, which the owner must answer.
func (m *Machine) Receive(now time.Duration, from int, message *Message) (answer bool) {
	defer m.begin(now)()
	n := m.neighbour(from)
	answer = message.left.Has(from) && !n.saidGoodbye
	n.saidGoodbye = n.saidGoodbye || answer
	n.Quiet = 0
	n.Refused = false
	if message.Lifeline.Number > n.confirmed.Number {
		n.confirmed = message.Lifeline
	}
	for t := range n.knows {
		n.knows[t] = n.knows[t].max(message.logs[t].progress())
	}
	m.merge(&message.state)
	for _, s := range message.suspicions {
		if s.count > m.suspicionCount(s.rank) {
			m.noteSuspicion(s)
		}
	}
	return answer
}

// Observe takes in what the owner knows of its contact with a neighbour. The owner calls it whenever a lifeline
// changes or a port refuses, at every interval while the neighbour's heartbeats are late, and when they resume.
func (m *Machine) Observe(now time.Duration, rank int, contact Contact) {
	defer m.begin(now)()
	n := m.neighbour(rank)
	n.Contact = contact
	m.declareIfDead(n)
	if m.SawDie(rank) || n.watched && m.Silent(rank) {
		m.suspect(rank)
	}
}

// Tick lets time pass.
func (m *Machine) Tick(now time.Duration) { m.begin(now)() }

// NeedsTick reports whether time alone can change what the machine does or says. It cannot in an idle communicator.
func (m *Machine) NeedsTick() bool {
	if m.Deciding() && !m.left.Has(m.Rank) {
		return true
	}
	for _, s := range m.suspicions {
		if m.suspected(s.rank) && !m.hadTimeToRefute(s.rank) {
			return true
		}
	}
	return false
}

// Leave says goodbye. From then on this rank only passes on what it hears.
func (m *Machine) Leave(now time.Duration) {
	defer m.begin(now)()
	m.left = m.left.With(m.Rank)
}

// Exclude evicts ranks without a decision, because this rank has gone on without them.
func (m *Machine) Exclude(now time.Duration, ranks Set) {
	defer m.begin(now)()
	m.excluded = m.excluded.Union(ranks)
}

// Gone reports whether a rank has said goodbye or is dead.
func (m *Machine) Gone(rank int) bool { return m.left.Has(rank) || m.dead.Has(rank) }

// begin starts the handling of an event. The function that it returns ends it: that takes every step
// of the protocol which the event has made possible, and notes who must be told.
func (m *Machine) begin(now time.Duration) (end func()) {
	m.now = now
	before := m.facts
	return func() {
		if !m.left.Has(m.Rank) {
			m.replaceMissingNeighbours()
			for _, n := range m.neighbours {
				n.blocksStep = false
			}
			m.advance(Agreement)
			m.advance(Repair)
		}
		if m.facts != before {
			m.publish(&before)
		}
	}
}
