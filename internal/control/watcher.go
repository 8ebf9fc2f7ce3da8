package control

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/port"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// watcher keeps a connection to one rank. The Monitor's lock guards its fields.
type watcher struct {
	watching bool
	sought   bool // without waiting for a tick
	owesDial bool // even if the rank dials this one: Init is the time to find an address that does not work
	heard    bool
	address  netip.AddrPort // that is known to lead to the rank, if any is
	dialing  bool
	pinned   bool // the last dial was to that address alone
	dialErr  error
	// vanishedAt is when a rank was found gone that had never been heard. Its own
	// neighbours know whether it closed or died, and their word may be on its way.
	vanishedAt time.Time
}

// vanishedWait is how long to wait for that word, before operations take the rank as closed.
const vanishedWait = time.Second

func (m *Monitor) watcher(rank int) *watcher {
	if m.watchers[rank] == nil {
		m.watchers[rank] = new(watcher)
	}
	return m.watchers[rank]
}

// hear notes the first heartbeat on a connection, which shows a path that works.
func (w *watcher) hear(e *edge, addresses []netip.AddrPort) {
	w.heard = true
	remote := e.conn.RemoteAddr().(*net.TCPAddr).AddrPort()
	source := slices.IndexFunc(addresses, func(a netip.AddrPort) bool { return a.Addr() == remote.Addr().Unmap() })
	if e.dialed {
		w.address = remote
	} else if source >= 0 {
		w.address = addresses[source]
	}
}

// chooseWatched starts to watch ranks. At the end of a large job each that takes another's place soon leaves too.
// So unless a decision needs it, the next tick is time enough to dial.
func (m *Monitor) chooseWatched() {
	eager := m.size() <= member.Clique || !m.assembled() || m.machine.Deciding()
	for rank := range m.machine.Watched() {
		w := m.watcher(rank)
		if w.watching = true; eager && !w.sought {
			if w.sought = true; m.machine.DialsFirst(rank) {
				w.owesDial = !m.assembled()
				m.redial(rank)
			}
		}
	}
}

// acquainted reports whether this rank is in touch with all that it watches.
func (m *Monitor) acquainted() bool {
	for _, w := range m.watchers {
		if w.owesDial {
			return false
		}
	}
	return m.machine.Acquainted()
}

// redial reaches for a rank to which there is no connection, or only a quiet one.
// That one is kept meanwhile: a stopped rank will find its fate there when it wakes.
func (m *Monitor) redial(rank int) {
	w, connected := m.watcher(rank), false
	for e := range m.edges {
		connected = connected || e.rank == rank
	}
	// Loopback has no other path to try, and dialing would only add to the load that makes a rank late.
	late := m.machine.Late(rank) && m.Roster[rank].Network != m.Roster[m.Rank].Network
	if !w.watching || w.dialing || connected && !w.owesDial && !late || m.machine.Gone(rank) || m.departed(m.Rank) {
		return
	}
	w.dialing = true
	again := w.dialErr != nil // one failure may be this rank's own pause
	// Only the known address can show a death, since others may never answer. But it may be the one that has failed.
	at, limit := netip.AddrPort{}, m.silence*3/4
	if w.pinned = w.address.IsValid() && !connected && (!again || !w.pinned); w.pinned {
		at, limit = w.address, m.silence/4
	}
	m.running.Go(func() {
		ctx, cancel := context.WithTimeout(m.ctx, limit)
		defer cancel()
		conn, err := port.Persist(ctx, func() (net.Conn, error) { return m.Dial(ctx, rank, at) })
		m.mu.Lock()
		defer m.mu.Unlock()
		switch w.dialing, w.dialErr = false, err; {
		case err == nil:
			w.owesDial = false
			m.connect(rank, conn, true)
			m.stir()
		case port.Gone(err) && !m.machine.Gone(rank):
			m.refused(rank, w)
		case w.owesDial && again:
			m.fail(&failure.Notice{Cause: failure.Unreachable, Rank: rank, Detail: fmt.Sprintf("rank %d %v", m.Rank, err)})
		}
	})
}

// refused handles the kernel's word that a rank is gone. A broken connection alone proves nothing.
func (m *Monitor) refused(rank int, w *watcher) {
	m.machine.Refused(sys.Uptime(), rank)
	if w.heard || !m.assembled() {
		m.fail(&failure.Notice{Cause: failure.Died, Rank: rank, Detail: w.dialErr.Error()})
	} else if w.vanishedAt.IsZero() {
		w.vanishedAt = time.Now()
	}
	m.note()
}

func (m *Monitor) keepTime() {
	ticker := time.NewTicker(m.interval)
	defer ticker.Stop()
	for {
		select {
		case <-m.ctx.Done():
			return
		case <-ticker.C:
			m.tick()
		}
	}
}

func (m *Monitor) tick() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.machine.Tick(sys.Uptime())
	m.beat()
	m.auditAll()
	for rank := range m.machine.Watched() {
		switch w := m.watcher(rank); {
		case m.state.Vanished.Has(rank):
		case !w.vanishedAt.IsZero():
			if time.Since(w.vanishedAt) > vanishedWait {
				m.state.Vanished = m.state.Vanished.With(rank)
				m.changed()
			}
		case !m.machine.Quiet(rank):
		case !w.heard && w.dialErr != nil:
			m.fail(&failure.Notice{Cause: failure.Unreachable, Rank: rank, Detail: fmt.Sprintf("rank %d %v", m.Rank, w.dialErr)})
		default:
			m.fail(&failure.Notice{Cause: failure.Silent, Rank: rank, Detail: fmt.Sprintf("rank %d heard nothing from it for %v", m.Rank, m.silence)})
		}
		m.redial(rank)
	}
	m.note()
}
