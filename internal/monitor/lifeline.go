package monitor

import (
	"context"
	"errors"
	"hash/fnv"
	"io"
	"net"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A lifeline is a connection to a neighbour that carries no data, and whose orderly end shows that the
// neighbour's process has ended. The connection for heartbeats cannot show that: the kernel resets a
// socket that is closed with unread data, and a firewall can forge a reset. Package member has the argument.

// keepAlive keeps a lifeline in the tables of NATs and firewalls, and finds one that only the other end has lost.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 15 * time.Second, Interval: 15 * time.Second}

// lifeline is a watcher's part in keeping one. The Monitor's lock guards its fields.
type lifeline struct {
	conn    net.Conn // nil if there is none
	number  uint64   // of the latest
	dialing bool
	dialErr error
	stale   bool // heartbeats have had to take a new connection, so this one's path may be lost too
}

// AcceptLifeline takes a lifeline that another rank's Monitor dialed.
func (m *Monitor) AcceptLifeline(rank int, number uint64, conn net.Conn) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.holdLifeline(rank, number, conn)
}

// dialLifeline makes the lifeline to a rank, if it is for this rank to dial and there is no good one.
func (m *Monitor) dialLifeline(rank int) {
	w := m.watcher(rank)
	l := &w.lifeline
	if l.dialing || l.conn != nil && !l.stale || m.machine.Gone(rank) || m.departed(m.Rank) || !m.machine.DialsLifeline(rank) {
		return
	}
	l.dialing, l.stale = true, false
	l.number++
	number, at := l.number, w.address
	m.running.Go(func() {
		ctx, cancel := context.WithTimeout(m.ctx, m.dialLimit())
		defer cancel()
		conn, err := socket.Retry(ctx, func() (net.Conn, error) { return m.Dial(ctx, rank, wire.Lifeline, number, at) })
		m.mu.Lock()
		defer m.mu.Unlock()
		l.dialing, l.dialErr = false, err
		if err == nil {
			m.holdLifeline(rank, number, conn)
		}
	})
}

func (m *Monitor) holdLifeline(rank int, number uint64, conn net.Conn) {
	l := &m.watcher(rank).lifeline
	if m.ctx.Err() != nil || number < l.number {
		revoke(conn)
		return
	}
	if l.conn != nil {
		revoke(l.conn)
	}
	l.conn, l.number = conn, number
	_ = socketOf(conn).SetKeepAliveConfig(keepAlive) // without it, a lost lifeline is found later
	m.machine.LifelineOpened(rank, number, pathOf(conn))
	for e := range m.edges {
		if e.rank == rank {
			e.beat() // which names the lifeline
		}
	}
	m.stir()
	m.running.Go(func() { m.awaitEnd(rank, conn) })
}

func (m *Monitor) awaitEnd(rank int, conn net.Conn) {
	_, err := conn.Read(make([]byte, 1))
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.watcher(rank).lifeline.conn != conn {
		return
	}
	if errors.Is(err, io.EOF) {
		m.releaseLifeline(rank)
		m.machine.LifelineEnded(sys.Uptime(), rank)
		m.failIfDead(rank)
	} else {
		m.revokeLifeline(rank)
	}
	m.note()
}

func (m *Monitor) revokeLifeline(rank int) {
	m.releaseLifeline(rank)
	m.machine.LifelineLost(sys.Uptime(), rank)
}

func (m *Monitor) releaseLifeline(rank int) {
	if l := &m.watcher(rank).lifeline; l.conn != nil {
		revoke(l.conn)
		l.conn = nil
	}
}

// revoke closes a lifeline in a way that cannot be taken for a death. It does not block, since the socket is empty.
func revoke(conn net.Conn) {
	if _, err := conn.Write([]byte{0}); err != nil {
		_ = socketOf(conn).SetLinger(0) // so that it ends in a reset
	}
	_ = conn.Close()
}

// pathOf condenses a connection's two addresses, in a way that does not depend on which end is asking.
func pathOf(conn net.Conn) (path uint64) {
	for _, end := range []net.Addr{conn.LocalAddr(), conn.RemoteAddr()} {
		hash := fnv.New64a()
		_, _ = io.WriteString(hash, end.String()) // cannot fail
		path += hash.Sum64()
	}
	return path
}

func socketOf(conn net.Conn) *net.TCPConn {
	if sealed, ok := conn.(*wire.TLSConn); ok {
		conn = sealed.Socket()
	}
	return conn.(*net.TCPConn)
}
