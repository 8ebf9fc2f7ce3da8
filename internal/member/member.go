// Package member decides who is in a communicator: which ranks are silent, dead
// or gone, and what the rest agree on.
//
// A Machine is one rank's part. It has no I/O, clock or goroutine: its owner
// feeds it messages, refusals and the time, and sends its Message to each
// neighbour at every Tick and whenever it is Owed one. Messages may be
// lost, delayed, repeated or reordered.
package member

import (
	"iter"
	"slices"
	"time"
)

// Config describes a rank to its Machine.
type Config struct {
	Rank     int
	Silence  []time.Duration // each rank's limit
	Interval time.Duration   // between ticks
	// Founders, if not 0, is how many of the first ranks the first agreement needs a
	// majority of. So newcomers that fall silent cannot leave members in doubt.
	Founders int
	// Strict takes no refusal for a death, and breaks no tie. It is the same on every rank.
	Strict bool
}

// Machine is not safe for concurrent use. Times are positive, and come from a
// clock that runs on while the process is stopped.
type Machine struct {
	Config
	state
	spreading
	now        time.Duration
	lastTick   time.Duration
	nextBallot time.Duration // rivals for the lead give each other time
	neighbours []*neighbour
	doubtedAt  map[int]time.Duration // when each suspicion was first heard of
	isQuorum   func(Set) bool        // a field, so that a test can plant a fault
}

// neighbour is a rank that this one watches, or has heard from.
//
// A refused connection shows that a rank is gone, but not what it did last: this
// rank may have been stopped, while that one voted it out and finished. So a
// refusal means death only under a lease, which runs for the silence limit from
// a stamp that the neighbour has echoed. In return a rank counts itself in no
// quorum until each holder of a lease on it knows what it is about to say.
// Hence news of a death always comes with every word of the dead that counted.
type neighbour struct {
	rank    int
	watched bool
	quiet   time.Duration // since it was heard, not counting this rank's own pauses
	refused bool
	left    bool // by its own word

	stamp     time.Duration // its latest
	leaseEnds time.Duration // this rank's on it
	owedUntil time.Duration // its lease on this rank has ended by then
	knows     [topics]progress
}

// New returns the machine of a rank that has heard nothing yet.
func New(config Config, now time.Duration) *Machine {
	m := &Machine{Config: config, spreading: spreading{version: 1, news: 1}, now: now, lastTick: now, doubtedAt: make(map[int]time.Duration)}
	m.isQuorum = m.majority
	for distance := range distances(m.size()) {
		m.neighbour((m.Rank + distance) % m.size()).watched = true
		m.neighbour((m.Rank - distance + m.size()) % m.size()).watched = true
	}
	return m
}

// distances yields 1, 2, 3, 4, 8, 16, … so news takes log n hops, and the ranks of a Clique all watch each other.
func distances(size int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for distance := 1; distance < size; distance += max(1, distance&^3) {
			if !yield(distance) {
				return
			}
		}
	}
}

// DialsFirst reports whether it is for this rank to make the first connection to one that it watches.
func (m *Machine) DialsFirst(rank int) bool {
	ahead := (rank - m.Rank + m.size()) % m.size()
	behind, all := m.size()-ahead, slices.Collect(distances(m.size()))
	return !slices.Contains(all, behind) || slices.Contains(all, ahead) && (ahead < behind || ahead == behind && m.Rank < rank)
}

func (m *Machine) size() int { return len(m.Silence) }

func (m *Machine) find(rank int) *neighbour {
	if i := slices.IndexFunc(m.neighbours, func(n *neighbour) bool { return n.rank == rank }); i >= 0 {
		return m.neighbours[i]
	}
	return nil
}

func (m *Machine) neighbour(rank int) *neighbour {
	n := m.find(rank)
	if n == nil {
		n = &neighbour{rank: rank}
		m.neighbours = append(m.neighbours, n)
	}
	return n
}

// Watched yields the ranks to which this one should keep a connection.
func (m *Machine) Watched() iter.Seq[int] {
	return func(yield func(int) bool) {
		for _, n := range m.neighbours {
			if n.watched && !m.Gone(n.rank) && !yield(n.rank) {
				return
			}
		}
	}
}

// Acquainted reports whether this rank would know the death of any that it watches.
func (m *Machine) Acquainted() bool {
	return !slices.ContainsFunc(m.neighbours, func(n *neighbour) bool { return n.watched && n.leaseEnds == 0 })
}

// Gone reports whether a rank has said goodbye or is dead.
func (m *Machine) Gone(rank int) bool { return m.left.Has(rank) || m.dead.Has(rank) }

// Quiet reports whether a watched rank has not been heard for the silence limit.
func (m *Machine) Quiet(rank int) bool {
	n := m.find(rank)
	return n != nil && n.quiet > m.Silence[m.Rank]+m.Interval // its last heartbeat came at any time within a tick
}

// Late reports whether a watched rank has missed enough heartbeats that another path to it is worth a try.
func (m *Machine) Late(rank int) bool {
	n := m.find(rank)
	return n != nil && n.quiet > m.Silence[m.Rank]/3
}

// Lost reports whether a rank is not worth waiting for, though it may come back.
// Hearsay counts only once the rank has had time to deny it.
func (m *Machine) Lost(rank int) bool {
	if !m.suspected(rank) {
		return false
	}
	n := m.find(rank)
	return n != nil && (n.refused || m.Quiet(rank)) || m.now-m.doubtedAt[rank] > 2*m.Interval
}

// Message returns what to send to a neighbour.
func (m *Machine) Message(now time.Duration, to int) Message {
	return Message{Stamp: now, Echo: m.neighbour(to).stamp, state: m.state}
}

// Receive takes in a message, and reports whether its sender needs an answer: to get a lease, or to its goodbye.
func (m *Machine) Receive(now time.Duration, from int, message *Message) (answer bool) {
	defer m.begin(now)()
	n := m.neighbour(from)
	answer = now > n.owedUntil || message.left.Has(from) && !n.left
	n.left = n.left || message.left.Has(from)
	n.quiet, n.refused, n.stamp = 0, false, max(n.stamp, message.Stamp)
	n.owedUntil = now + m.Silence[from] + m.Silence[from]/64 // clocks drift
	if message.Echo > 0 {
		n.leaseEnds = max(n.leaseEnds, message.Echo+m.Silence[m.Rank])
	}
	for t := range n.knows {
		n.knows[t] = n.knows[t].max(message.polls[t].progress())
	}
	m.merge(&message.state)
	for _, d := range message.doubts {
		if d.count > m.doubtOf(d.rank) {
			m.doubt(d)
		}
	}
	return answer
}

// Refused notes that the kernel says a rank is no longer where it was.
func (m *Machine) Refused(now time.Duration, rank int) {
	defer m.begin(now)()
	n := m.neighbour(rank)
	if n.refused = true; now < n.leaseEnds && !m.Strict && !m.left.Has(rank) {
		m.dead = m.dead.With(rank)
	}
	m.suspect(n)
}

// Tick lets time pass.
func (m *Machine) Tick(now time.Duration) {
	defer m.begin(now)()
	// A long gap means that this process was paused, which is not the others' silence.
	elapsed := min(now-m.lastTick, 2*m.Interval)
	m.lastTick = now
	for _, n := range m.neighbours {
		if n.watched {
			n.quiet += elapsed
			m.suspect(n)
		}
	}
}

// Leave says goodbye. From then on this rank only passes on what it hears.
func (m *Machine) Leave(now time.Duration) {
	defer m.begin(now)()
	m.left = m.left.With(m.Rank)
}

func (m *Machine) suspect(n *neighbour) {
	if count := m.doubtOf(n.rank); count%2 == 0 && !m.Gone(n.rank) && (n.refused || m.Quiet(n.rank)) {
		m.doubt(doubt{n.rank, count + 1})
	}
}

func (m *Machine) doubt(d doubt) {
	if d.rank == m.Rank {
		d.count += d.count % 2
	}
	m.setDoubt(d)
	m.doubtedAt[d.rank] = m.now
	m.announce()
}

// begin starts the handling of an event, and returns what ends it by drawing all conclusions.
func (m *Machine) begin(now time.Duration) (end func()) {
	m.now = now
	before := m.facts
	return func() {
		if !m.left.Has(m.Rank) {
			m.replaceWatched()
			m.advance(Agreement)
			m.advance(Repair)
		}
		if m.facts != before {
			m.spread(&before)
		}
	}
}

// replaceWatched watches the next rank in place of each that is missing, which keeps the rest connected.
func (m *Machine) replaceWatched() {
	if m.left == "" && m.dead == "" && m.doubts == nil {
		return
	}
	for distance := range distances(m.size()) {
		for d := distance; d < m.size(); d++ {
			rank := (m.Rank + d) % m.size()
			if !m.Gone(rank) && !m.suspected(rank) {
				m.neighbour(rank).watched = true
				break
			}
		}
	}
}
