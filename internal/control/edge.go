package control

import (
	"bufio"
	"net"
	"time"

	"github.com/tutti-ccl/tutti/internal/call"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/port"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// edge is a connection to a neighbour. The Monitor's lock guards its fields.
type edge struct {
	rank         int
	conn         net.Conn
	heard        bool
	dialed       bool          // by this rank
	due          chan struct{} // holds a value when a heartbeat should go
	written      uint64        // the last version of the state that went
	wantsHistory bool          // the ledgers differ, and the next heartbeat should show where
	saidFarewell bool          // the neighbour knows that this rank has departed
}

// Accept takes a connection that another rank's Monitor dialed.
func (m *Monitor) Accept(rank int, conn net.Conn) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.connect(rank, conn, false)
}

func (m *Monitor) connect(rank int, conn net.Conn, dialed bool) {
	if m.ctx.Err() != nil {
		_ = conn.Close()
		return
	}
	for old := range m.edges {
		if old.rank == rank && old.dialed == dialed {
			_ = old.conn.Close() // its dialer has given up on it
		}
	}
	e := &edge{rank: rank, conn: conn, dialed: dialed, due: make(chan struct{}, 1)}
	ended := make(chan struct{})
	m.edges[e] = struct{}{}
	e.beat()
	m.running.Go(func() { m.speak(e, ended) })
	m.running.Go(func() { m.listen(e, ended) })
}

func (m *Monitor) listen(e *edge, ended chan<- struct{}) {
	for reader := bufio.NewReaderSize(e.conn, 512); ; {
		var h heartbeat
		if wire.Read(reader, &h) != nil {
			break
		}
		m.hear(e, &h)
	}
	close(ended)
	if _ = e.conn.Close(); !e.heard { // which only this goroutine sets
		port.Pause(m.ctx, time.Millisecond) // a rank that is closing drops connections as fast as they come
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.edges, e)
	m.redial(e.rank)
	m.stir()
}

func (e *edge) beat() {
	select {
	case e.due <- struct{}{}:
	default:
	}
}

func (m *Monitor) beat() {
	for e := range m.edges {
		e.beat()
	}
}

// speak leaves a broken connection to the reader, which may have a goodbye still to read.
func (m *Monitor) speak(e *edge, ended <-chan struct{}) {
	var h heartbeat
	var encoded []byte
	for {
		select {
		case <-e.due:
		case <-ended:
			return
		}
		m.mu.Lock()
		version, calls := m.version, 1
		if h.State = nil; e.written < version {
			h.State = &m.state
		}
		if e.wantsHistory {
			calls, e.wantsHistory = call.Remembered, false
		} else if m.departed(m.Rank) || m.departed(e.rank) {
			calls = m.lastWord(e.rank)
		}
		h.Message = m.machine.Message(sys.Uptime(), e.rank)
		h.Calls = m.Ledger.Recent(h.Calls[:0], calls)
		encoded = wire.Append(encoded[:0], &h)
		m.mu.Unlock()

		if _, err := e.conn.Write(encoded); err != nil {
			return
		}
		m.mu.Lock()
		e.written = version
		m.stir()
		m.mu.Unlock()
		if m.size() > 16 {
			// In a large job each rank has news at once, which is better sent together.
			port.Pause(m.ctx, min(time.Duration(m.size())*50*time.Microsecond, 20*time.Millisecond))
		}
	}
}

// lastWord is how many calls to show a neighbour that will get no chance to ask for more.
func (m *Monitor) lastWord(rank int) int {
	latest, theirs := m.Ledger.Latest(), uint64(0)
	if heard := m.calls[rank]; len(heard) > 0 {
		theirs = heard[len(heard)-1].Seq
	}
	return call.MaxLead + int(min(latest-min(latest, theirs), call.Remembered))
}

func (m *Monitor) hear(e *edge, h *heartbeat) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.machine.Receive(sys.Uptime(), e.rank, &h.Message) {
		e.beat()
	}
	e.saidFarewell = h.Left().Has(m.Rank)
	if !e.heard {
		e.heard = true
		m.watcher(e.rank).hear(e, m.Roster[e.rank].Addresses)
	}
	if h.State != nil && h.State.Failure != nil {
		m.fail(h.State.Failure)
	}
	m.calls[e.rank] = h.Calls
	if m.audit(e.rank) {
		e.wantsHistory = true
		e.beat()
	}
	if h.State != nil && m.state.merge(h.State) {
		m.changed()
	}
	m.note()
}

// audit compares this rank's ledger with what a neighbour last sent. As the
// ranks are connected, any two that differ make some two neighbours differ.
// It reports true if they do, but it takes more history to say where.
func (m *Monitor) audit(rank int) (needsHistory bool) {
	theirs := m.calls[rank]
	d, differs := m.Ledger.Compare(theirs)
	if !differs || m.state.Failure != nil {
		return false
	}
	if d.Earlier && len(theirs) == 1 {
		return true
	}
	m.fail(failure.Mismatch(m.Rank, rank, d))
	return false
}

func (m *Monitor) auditAll() {
	for rank := range m.calls {
		m.audit(rank)
	}
}
