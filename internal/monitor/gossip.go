package monitor

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// message is all that a rank knows. It is the only thing that neighbours say to each other, so any later one makes up for its loss.
type message struct {
	member.Message
	State state
	Calls []operation.Record // the sender's latest collectives, oldest first
	Final bool               // the sender is a tombstone, which answers nothing
}

// Fields implements wire.Message.
func (msg *message) Fields(c *wire.Codec) {
	msg.Message.Fields(c)
	msg.State.Fields(c)
	wire.List(c, &msg.Calls, wire.Record)
	c.Bool(&msg.Final)
}

// outbox is what has been sent to a neighbour.
type outbox struct {
	composed        uint64        // the Monitor's version in the latest message
	composedMachine uint64        // the machine's version in it
	composedCall    uint64        // the number of the latest collective in it
	written         uint64        // the Monitor's version in the latest message that has left this process
	notBefore       time.Duration // the earliest uptime for the next message
	delayed         bool          // a timer will send it then
	knowsDeparture  bool          // the neighbour has answered this rank's goodbye, or never will
}

// flushLimit bounds the wait for news to leave this process.
const flushLimit = 200 * time.Millisecond

// handler is a Monitor as package liveness sees it.
type handler Monitor

// Compose implements liveness.Handler.
func (h *handler) Compose(rank int, buffer []byte) ([]byte, uint64) {
	m := (*Monitor)(h)
	m.mu.Lock()
	defer m.mu.Unlock()
	n := m.neighbour(rank)
	msg := &m.outgoing
	*msg = message{Message: m.machine.Message(rank), State: m.state, Calls: m.History.Recent(msg.Calls[:0], m.callsToShow(n))}
	n.composed, n.composedMachine = m.version, m.machine.Version()
	n.composedCall = latestOf(msg.Calls)
	n.notBefore = sys.Uptime() + m.batchingDelay()
	return wire.AppendEncoded(buffer, msg), m.version
}

// Written implements liveness.Handler.
func (h *handler) Written(rank int, version uint64) {
	m := (*Monitor)(h)
	m.mu.Lock()
	defer m.mu.Unlock()
	n := m.neighbour(rank)
	n.written = max(n.written, version)
	m.wakeWaiters()
}

// Receive implements liveness.Handler.
func (h *handler) Receive(rank int, encoded []byte) {
	var msg message
	if wire.Decode(encoded, &msg) != nil {
		return
	}
	m := (*Monitor)(h)
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.closed() {
		m.receive(m.neighbour(rank), &msg)
	}
}

func (m *Monitor) receive(n *neighbour, msg *message) {
	if m.machine.Receive(sys.Uptime(), n.rank, &msg.Message) {
		m.send(n)
	}
	n.knowsDeparture = n.knowsDeparture || msg.Final || msg.Left().Has(m.Rank)
	if msg.State.Failure != nil {
		m.fail(msg.State.Failure)
	}
	n.keepCalls(msg.Calls)
	m.compareWith(n)
	if msg.State.Suspicions > m.state.Suspicions {
		m.suspicionAt.Store(int64(sys.Uptime()))
	}
	if m.state.merge(&msg.State) {
		m.updateLimit()
		m.changed()
	}
	m.afterEvent()
}

// changed makes a new version, and sends it to the neighbours that are owed it at once. The rest get it at the next tick.
// It is called under the lock, after any change to the state or the machine.
func (m *Monitor) changed() {
	m.answerQuery()
	m.reportDepartures()
	m.version++
	m.machineVersion = m.machine.Version()
	for _, n := range m.neighbours {
		if m.state != m.announced || m.machine.Owed(n.rank) > n.composedMachine {
			m.send(n)
		}
	}
	m.announced = m.state
	m.scheduleTick()
	m.wakeWaiters()
}

// send has a message go to a neighbour soon.
func (m *Monitor) send(n *neighbour) {
	if n.delayed {
		return
	}
	wait := n.notBefore - sys.Uptime()
	if wait <= 0 {
		m.Endpoint.Send(n.rank)
		return
	}
	n.delayed = true
	time.AfterFunc(wait, func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		n.delayed = false
		m.Endpoint.Send(n.rank)
	})
}

// batchingDelay is the least time between two messages to a neighbour. In a large job that is in trouble or
// ending, many ranks have news at once, which is better sent together.
func (m *Monitor) batchingDelay() time.Duration {
	calm := m.state.Failure == nil && !m.queryIsOpen() && m.machine.Left() == ""
	if calm || m.size() <= 16 {
		return 0
	}
	forNews := min(time.Duration(m.size())*50*time.Microsecond, 20*time.Millisecond)
	forCores := time.Duration(m.RanksPerCore) * time.Millisecond
	return min(max(forNews, forCores), flushLimit/2)
}

// sendToAllBehind sends to the neighbours that lack the latest version or the latest collective.
func (m *Monitor) sendToAllBehind() {
	latest := m.History.Latest()
	for _, n := range m.neighbours {
		if n.composed < m.version || n.composedCall < latest {
			m.send(n)
		}
	}
}

// flush waits until the present version has been written to every neighbour that is connected, for some time at most.
func (m *Monitor) flush(limit time.Duration) {
	version := m.version
	m.sendToAllBehind()
	m.awaitConnected(limit, func(n *neighbour) bool { return n.written >= version })
}

// awaitConnected waits until something is true of every neighbour that is connected, for some time at most.
func (m *Monitor) awaitConnected(limit time.Duration, met func(*neighbour) bool) {
	m.awaitFor(limit, func() bool {
		for _, n := range m.neighbours {
			// A rank that is gone or paused never opens its channel, though its process may be connected.
			mayOpen := n.status.Heard || !m.machine.Gone(n.rank) && !m.machine.Unresponsive(n.rank)
			if n.status.Connected && mayOpen && !met(n) {
				return false
			}
		}
		return true
	})
}
