package member

import (
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// lockstep runs a machine for each rank, and delivers each round's messages in the next. No
// time passes but a moment for each round, so nothing is left to ticks.
type lockstep struct {
	now      time.Duration
	machines []*Machine
	told     [][]uint64 // the last version sent, by rank and neighbour
	answers  [][]int    // ranks that are waiting for one, by rank
	killed   Set

	rounds         int
	sent, received []int
}

type envelope struct {
	from, to int
	message  *Message
}

func newLockstep(size int) *lockstep {
	l := &lockstep{now: 1, told: make([][]uint64, size), answers: make([][]int, size)}
	for rank := range size {
		m := New(Config{Rank: rank, Size: size, Silence: silence, Interval: interval}, l.now)
		for neighbour := range m.Watched() {
			m.Observe(l.now, neighbour, Contact{Own: Lifeline{Number: 1}, Theirs: Lifeline{Number: 1}})
		}
		l.machines = append(l.machines, m)
	}
	return l
}

func (l *lockstep) collect(m *Machine, mail []envelope) []envelope {
	told := append(l.told[m.Rank], make([]uint64, len(m.neighbours)-len(l.told[m.Rank]))...)
	var message *Message
	for i, n := range m.neighbours {
		if !m.Gone(n.rank) && !n.Refused && (m.Owed(n.rank) > told[i] || slices.Contains(l.answers[m.Rank], n.rank)) {
			told[i] = m.version
			if message == nil {
				message = new(m.Message(n.rank))
			}
			mail = append(mail, envelope{m.Rank, n.rank, message})
		}
	}
	l.told[m.Rank], l.answers[m.Rank] = told, l.answers[m.Rank][:0]
	return mail
}

// settle runs until no rank has anything to say.
func (l *lockstep) settle() {
	for mail := []envelope{}; ; l.rounds++ {
		mail, l.now = mail[:0], l.now+time.Microsecond
		for _, m := range l.machines {
			if !l.killed.Has(m.Rank) {
				mail = l.collect(m, mail)
			}
		}
		if len(mail) == 0 {
			return
		}
		for _, e := range mail {
			l.sent[e.from]++
			if l.killed.Has(e.to) {
				l.findDead(e.from, e.to)
				continue
			}
			l.received[e.to]++
			if l.machines[e.to].Receive(l.now, e.from, e.message) {
				l.answers[e.to] = append(l.answers[e.to], e.from)
			}
		}
	}
}

// findDead has a rank find that another's port refuses, and that its lifeline has ended if it had one.
func (l *lockstep) findDead(finder, dead int) {
	m := l.machines[finder]
	contact := m.neighbour(dead).Contact
	contact.Refused, contact.Ended = true, contact.Theirs.Number != 0
	m.Observe(l.now, dead, contact)
}

// kill has the neighbours of some ranks find them gone, as they would through their broken connections.
func (l *lockstep) kill(ranks ...int) {
	for _, rank := range ranks {
		l.killed = l.killed.With(rank)
	}
	for _, rank := range ranks {
		for neighbour := range l.machines[rank].Watched() {
			l.findDead(neighbour, rank)
		}
	}
}

func (l *lockstep) decide(t *testing.T, topic Topic, number uint64, want Outcome) {
	t.Helper()
	for rank := range l.killed.Outside(len(l.machines)) {
		l.machines[rank].Vote(l.now, topic, number, true, "")
	}
	l.settle()
	for rank := range l.killed.Outside(len(l.machines)) {
		if got, decided := l.machines[rank].Outcome(topic, number); !decided || got != want {
			t.Fatalf("rank %d: decided is %v, yes is %v, and there are %d members", rank, decided, got.Yes, got.Members.Count())
		}
	}
}

func TestDecisionsCostLogarithmicMessagesAndRounds(t *testing.T) {
	for _, size := range []int{64, 256, 1000, 16384} {
		if size > 256 && testing.Short() {
			break
		}
		l, log := newLockstep(size), bits.Len(uint(size-1))
		measure := func(name string, messagesPerLog, roundsPerLog int, run func()) {
			l.rounds, l.sent, l.received = 0, make([]int, size), make([]int, size)
			run()
			most := max(slices.Max(l.sent), slices.Max(l.received))
			t.Logf("%5d ranks, %-6s %3d rounds, and at most %3d messages to or from a rank", size, name+":", l.rounds, most)
			if most > messagesPerLog*log || l.rounds > roundsPerLog*log {
				t.Errorf("that is more than %d log n rounds or %d log n messages", roundsPerLog, messagesPerLog)
			}
		}
		measure("Init", 12, 4, func() {
			l.settle()
			l.decide(t, Agreement, 1, Outcome{Yes: true})
		})
		measure("Agree", 7, 4, func() { l.decide(t, Agreement, 2, Outcome{Yes: true}) })
		measure("Repair", 24, 6, func() {
			l.kill(0, 1+rand.New(rand.NewPCG(uint64(size), 0)).IntN(size-1))
			l.decide(t, Repair, 1, Outcome{Members: setWhere(size, func(rank int) bool { return !l.killed.Has(rank) })})
		})
	}
}
