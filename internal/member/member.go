package member

import (
	"iter"
	"slices"
	"time"
)

// Config describes a rank to its Machine.
type Config struct {
	Rank, Size int
	Silence    time.Duration // the limit, which the owner may change between events
	Interval   time.Duration // between ticks
	// Founders, if not 0, is how many of the first ranks the first agreement needs a
	// majority of. So newcomers that fall silent cannot leave members in doubt.
	Founders int
	// Strict counts the dead in every majority, and breaks no tie. It is the same on every rank.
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

	// These rules are fields, so that a test can plant a fault in each.
	isQuorum    func(Set) bool
	provesDeath func(*neighbour) bool
	isDirect    func(*neighbour) bool
	isWitness   func(*neighbour) bool
}

// neighbour is a rank that this one watches, or has heard from.
type neighbour struct {
	rank    int
	watched bool
	quiet   time.Duration // since it was heard, not counting this rank's own pauses
	left    bool          // by its own word
	knows   [topics]progress
	lifeline
}

// New returns the machine of a rank that has heard nothing yet.
func New(config Config, now time.Duration) *Machine {
	m := &Machine{Config: config, spreading: spreading{version: 1, news: 1}, now: now, lastTick: now, doubtedAt: make(map[int]time.Duration)}
	m.isQuorum, m.provesDeath, m.isWitness = m.majority, (*neighbour).hungUpAndRefused, m.holdsLifeline
	m.isDirect = (*neighbour).seesSamePath
	for distance := range distances(m.Size) {
		m.neighbour((m.Rank + distance) % m.Size).watched = true
		m.neighbour((m.Rank - distance + m.Size) % m.Size).watched = true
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
func (m *Machine) DialsFirst(rank int) bool { return dialsFirst(m.Rank, rank, m.Size) }

func dialsFirst(from, to, size int) bool {
	ahead := (to - from + size) % size
	behind, all := size-ahead, slices.Collect(distances(size))
	return !slices.Contains(all, behind) || slices.Contains(all, ahead) && (ahead < behind || ahead == behind && from < to)
}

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

// Gone reports whether a rank has said goodbye or is dead.
func (m *Machine) Gone(rank int) bool { return m.left.Has(rank) || m.dead.Has(rank) }

// Quiet reports whether a watched rank has not been heard for the silence limit.
func (m *Machine) Quiet(rank int) bool {
	n := m.find(rank)
	return n != nil && n.quiet > m.Silence+m.Interval // its last heartbeat came at any time within a tick
}

// QuietFor returns how long a neighbour has not been heard, to within a tick.
func (m *Machine) QuietFor(rank int) time.Duration {
	if n := m.find(rank); n != nil {
		return n.quiet
	}
	return 0
}

// Lost reports whether a rank is not worth waiting for, though it may come back.
// Hearsay counts only once the rank has had time to deny it.
func (m *Machine) Lost(rank int) bool {
	if !m.suspected(rank) {
		return false
	}
	n := m.find(rank)
	return n != nil && (m.SawDie(rank) || m.Quiet(rank)) || m.now-m.doubtedAt[rank] > 2*m.Interval
}

// Message returns what to send to a neighbour.
func (m *Machine) Message(to int) Message {
	n := m.neighbour(to)
	return Message{Lifeline: n.held, Path: n.path, state: m.state}
}

// Receive takes in a message, and reports whether it is a goodbye, which needs an answer.
func (m *Machine) Receive(now time.Duration, from int, message *Message) (answer bool) {
	defer m.begin(now)()
	n := m.neighbour(from)
	answer = message.left.Has(from) && !n.left
	n.left = n.left || message.left.Has(from)
	n.quiet, n.refused = 0, false
	if message.Lifeline > n.confirmed {
		n.confirmed, n.theirPath = message.Lifeline, message.Path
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

// Tick lets time pass.
func (m *Machine) Tick(now time.Duration) {
	defer m.begin(now)()
	// A long gap means that this process was paused, which is not the others' silence.
	elapsed := min(now-m.lastTick, 2*m.Interval)
	m.lastTick = now
	for _, n := range m.neighbours {
		n.quiet += elapsed
		if n.watched {
			m.suspect(n)
		}
	}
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

func (m *Machine) suspect(n *neighbour) {
	if count := m.doubtOf(n.rank); count%2 == 0 && !m.Gone(n.rank) && (m.SawDie(n.rank) || m.Quiet(n.rank)) {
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
			for _, n := range m.neighbours {
				n.hinders = false
			}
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
	for distance := range distances(m.Size) {
		for d := distance; d < m.Size; d++ {
			rank := (m.Rank + d) % m.Size
			if !m.Gone(rank) && !m.suspected(rank) {
				if n := m.neighbour(rank); !n.watched {
					n.watched, n.quiet = true, 0
				}
				break
			}
		}
	}
}
