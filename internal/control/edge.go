package control

import (
	"bufio"
	"net"
	"time"

	"github.com/tutti-ccl/tutti/internal/call"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/port"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// edge is a connection to a neighbour. The Monitor's lock guards its fields.
type edge struct {
	rank         int
	conn         net.Conn
	due          chan struct{} // holds a value when a heartbeat should go
	written      uint64        // the last version of the state that went
	wantsHistory bool          // the ledgers differ, and the next heartbeat should show where
	saidFarewell bool          // the neighbour knows that this rank has departed
}

// Accept takes a connection from a rank that watches this one, and returns when it ends.
func (m *Monitor) Accept(rank int, conn net.Conn) { m.talk(rank, conn, nil) }

// talk exchanges heartbeats until the connection ends. w is nil if the other end is the watcher.
func (m *Monitor) talk(rank int, conn net.Conn, w *watcher) {
	defer conn.Close()
	e := &edge{rank: rank, conn: conn, due: make(chan struct{}, 1)}
	ended := make(chan struct{})
	m.mu.Lock()
	if m.ctx.Err() != nil {
		m.mu.Unlock()
		return
	}
	m.edges[e] = struct{}{}
	e.beat()
	m.running.Go(func() { m.speak(e, ended) })
	m.mu.Unlock()

	for reader := bufio.NewReaderSize(conn, 512); ; {
		var h heartbeat
		if wire.Read(reader, &h) != nil {
			break
		}
		m.hear(e, w, &h)
	}
	close(ended)
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.edges, e)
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
		if e.wantsHistory || m.state.Departed.has(m.Rank) || m.state.Departed.has(e.rank) {
			calls, e.wantsHistory = call.Remembered, false
		}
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
		if m.size() > 8 {
			// In a large job each rank has news at once, which is better sent together.
			port.Pause(m.ctx, min(time.Duration(m.size())*50*time.Microsecond, 20*time.Millisecond))
		}
	}
}

func (m *Monitor) hear(e *edge, w *watcher, h *heartbeat) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if w != nil {
		w.hear(e.conn)
	}
	if h.State != nil && h.State.Failure != nil {
		m.fail(h.State.Failure)
	}
	m.calls[e.rank] = h.Calls
	if m.audit(e.rank) {
		e.wantsHistory = true
		e.beat()
	}
	if h.State != nil {
		e.saidFarewell = h.State.Departed.has(m.Rank)
		if m.state.merge(h.State) {
			m.changed()
		}
	}
	m.stir()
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
