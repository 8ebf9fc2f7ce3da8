package control

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/port"
)

// watcher judges one rank. The Monitor's lock guards its fields.
type watcher struct {
	address netip.AddrPort // at which the rank has been heard, if it has
	quiet   time.Duration  // since it was
	dialErr error
	// vanished means that it was gone when first dialed, after Init. Its own
	// watchers know whether it closed or died, and their word may be on its way.
	vanished bool
}

// vanishedWait is how long to wait for that word, before taking the rank as departed.
const vanishedWait = time.Second

func (w *watcher) hear(conn net.Conn) {
	w.quiet, w.dialErr = 0, nil
	if address, ok := conn.RemoteAddr().(*net.TCPAddr); ok {
		w.address = address.AddrPort()
	}
}

// chooseWatched starts a watcher for each distance. A rank that has left is
// replaced by the next one, which keeps those that remain connected.
func (m *Monitor) chooseWatched() {
	if m.state.Departed.has(m.Rank) {
		return
	}
	for distance := 1; distance < m.size(); distance *= 2 {
		for d := distance; d < min(2*distance, m.size()); d++ {
			rank := (m.Rank + d) % m.size()
			w := m.watchers[rank]
			if m.state.Departed.has(rank) || w != nil && w.vanished {
				continue
			}
			if w == nil {
				w = new(watcher)
				m.watchers[rank] = w
				m.running.Go(func() { m.watch(rank, w) })
			}
			break
		}
	}
}

func (m *Monitor) watchesAll() bool {
	for _, w := range m.watchers {
		if !w.address.IsValid() {
			return false
		}
	}
	return true
}

// watch keeps a connection to a rank. A broken one alone proves nothing; a
// refusal at an address that worked does.
func (m *Monitor) watch(rank int, w *watcher) {
	for at, watching := (netip.AddrPort{}), true; watching; {
		ctx, cancel := context.WithTimeout(m.ctx, m.silence*3/4)
		conn, err := port.Persist(ctx, func() (net.Conn, error) { return m.Dial(ctx, rank, at) })
		cancel()
		began := time.Now()
		if err == nil {
			m.talk(rank, conn, w)
		}

		m.mu.Lock()
		at, w.dialErr = w.address, err
		watching = m.ctx.Err() == nil && !m.state.Departed.has(rank)
		if watching && port.Gone(err) {
			if watching = false; at.IsValid() || !m.assembled() {
				m.fail(&failure.Notice{Cause: failure.Died, Rank: rank, Detail: err.Error()})
			} else {
				w.vanished, w.quiet = true, 0
				m.chooseWatched()
			}
		}
		m.mu.Unlock()
		if watching && err == nil && time.Since(began) < time.Millisecond {
			port.Pause(m.ctx, time.Millisecond)
		}
	}
}

func (m *Monitor) keepTime() {
	ticker := time.NewTicker(m.interval)
	defer ticker.Stop()
	for last := time.Now(); ; {
		select {
		case <-m.ctx.Done():
			return
		case <-ticker.C:
		}
		now := time.Now()
		// A long gap means that this process was paused, which is not the others' silence.
		m.tick(min(now.Sub(last), 2*m.interval))
		last = now
	}
}

func (m *Monitor) tick(elapsed time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.beat()
	m.auditAll()
	for rank, w := range m.watchers {
		switch w.quiet += elapsed; {
		case m.state.Departed.has(rank):
		case w.vanished:
			if w.quiet > vanishedWait {
				m.state.Departed.add(rank)
				m.changed()
			}
		case w.quiet <= m.silence+m.interval: // the last heartbeat came at any time within a tick
		case !w.address.IsValid() && w.dialErr != nil:
			m.fail(&failure.Notice{Cause: failure.Unreachable, Rank: rank, Detail: fmt.Sprintf("rank %d %v", m.Rank, w.dialErr)})
		default:
			m.fail(&failure.Notice{Cause: failure.Silent, Rank: rank, Detail: fmt.Sprintf("rank %d heard nothing from it for %v", m.Rank, m.silence)})
		}
	}
	m.chooseWatched()
}
