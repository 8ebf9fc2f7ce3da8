package monitor

import (
	"bufio"
	"io"
	"net"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// edge is a connection to a neighbour. The Monitor's lock guards its fields.
type edge struct {
	rank         int
	conn         net.Conn
	stream       io.ReadWriter // that, in its cheapest form
	heard        bool
	dialed       bool          // by this rank
	due          chan struct{} // holds a value when a heartbeat should go
	sent, told   uint64        // the Monitor's version and the machine's, in the last heartbeat
	written      uint64        // the Monitor's, in the last that has left this process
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
	e := &edge{rank: rank, conn: conn, stream: conn, dialed: dialed, due: make(chan struct{}, 1)}
	if plain, ok := conn.(*net.TCPConn); ok {
		if raw, err := plain.SyscallConn(); err == nil {
			e.stream = sys.Hushed{RawConn: raw}
		}
	}
	ended := make(chan struct{})
	m.edges[e] = struct{}{}
	e.beat()
	m.running.Go(func() { m.speak(e, ended) })
	m.running.Go(func() { m.listen(e, ended) })
}

func (m *Monitor) listen(e *edge, ended chan<- struct{}) {
	for reader := bufio.NewReaderSize(e.stream, 512); ; {
		var h heartbeat
		if wire.Read(reader, &h) != nil {
			break
		}
		m.hear(e, &h)
	}
	close(ended)
	if _ = e.conn.Close(); !e.heard { // which only this goroutine sets
		socket.Sleep(m.ctx, time.Millisecond) // a rank that is closing drops connections as fast as they come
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
		select {
		case <-e.due: // this heartbeat will do for that too
		default:
		}
		version, calls := m.version, 1
		e.sent, e.told = version, m.machine.Version()
		if h.State = nil; e.written < version {
			h.State = &m.state
		}
		if e.wantsHistory {
			calls, e.wantsHistory = operation.HistoryLength, false
		} else if m.departed(m.Rank) || m.departed(e.rank) {
			calls = m.lastWord(e.rank)
		}
		h.Message = m.machine.Message(e.rank)
		h.Calls = m.History.Recent(h.Calls[:0], calls)
		encoded = wire.Append(encoded[:0], &h)
		m.mu.Unlock()

		if _, err := e.stream.Write(encoded); err != nil {
			return
		}
		m.mu.Lock()
		e.written = version
		m.stir()
		pause := m.pause()
		if m.mu.Unlock(); pause > 0 {
			socket.Sleep(m.ctx, pause)
		}
	}
}

// pause is the least time between two heartbeats on an edge. In a large job that is in trouble or
// ending, many ranks have news at once, which is better sent together.
func (m *Monitor) pause() time.Duration {
	if m.size() <= 16 || m.state.Failure == nil && (m.state.Roll.Number == 0 || m.rollDone) && m.machine.Left() == "" {
		return 0
	}
	forNews := min(time.Duration(m.size())*50*time.Microsecond, 20*time.Millisecond)
	forCores := time.Duration(m.RanksPerCore) * time.Millisecond
	return min(max(forNews, forCores), spreadLimit/2)
}

// lastWord is how many calls to show a neighbour that will get no chance to ask for more.
func (m *Monitor) lastWord(rank int) int {
	latest, theirs := m.History.Latest(), uint64(0)
	if heard := m.calls[rank]; len(heard) > 0 {
		theirs = heard[len(heard)-1].Seq
	}
	return operation.MaxLead + int(min(latest-min(latest, theirs), operation.HistoryLength))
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
		w := m.watcher(e.rank)
		if w.heard && m.assembled() {
			w.lifeline.stale = true
		}
		w.hear(e, m.Peers[e.rank].Addresses)
	}
	if h.State != nil && h.State.Failure != nil {
		m.fail(h.State.Failure)
	}
	m.calls[e.rank] = h.Calls
	if m.audit(e.rank) {
		e.wantsHistory = true
		e.beat()
	}
	if h.State != nil && h.State.Troubles > m.state.Troubles {
		m.troubledAt.Store(int64(sys.Uptime()))
	}
	if h.State != nil && m.state.merge(h.State) {
		m.updateLimit()
		m.changed()
	}
	m.note()
}

// audit compares this rank's ledger with what a neighbour last sent. As the
// ranks are connected, any two that differ make some two neighbours differ.
// It reports true if they do, but it takes more history to say where.
func (m *Monitor) audit(rank int) (needsHistory bool) {
	theirs := m.calls[rank]
	d, differs := m.History.Compare(theirs)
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
