package monitor

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// watcher keeps a connection to one rank. The Monitor's lock guards its fields.
type watcher struct {
	watching  bool
	sought    bool // without waiting for a tick
	owesDial  bool // even if the rank dials this one: Init is the time to find an address that does not work
	heard     bool
	address   netip.AddrPort // that is known to lead to the rank, if any is
	dialing   bool
	pinned    bool // the last dial was to that address alone
	dialErr   error
	owedFor   time.Duration // how long the making of the communicator has waited for a dial to the rank
	suspected bool
	lifeline  lifeline
	// vanishedAt is when a port refused whose rank had never been heard. Its own
	// neighbours know whether it closed or died, and their word may be on its way.
	vanishedAt time.Time
}

// vanishedWait is how long to wait for that word, before operations take the rank as closed.
const vanishedWait = time.Second

// firstProbe bounds the first attempt to reach a rank whose connection has ended; each later one gets twice as long. A port that
// is closing may complete a connection and then forget it without a reset, and only another attempt gets the refusal.
const firstProbe = 20 * time.Millisecond

// longestDial keeps dialLimit from growing with the silence limit.
const longestDial = 7500 * time.Millisecond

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
		w.watching = true
		if !eager || w.sought {
			continue
		}
		w.sought = true
		if m.machine.DialsFirst(rank) {
			w.owesDial = !m.assembled()
			m.redial(rank)
		}
		if !m.assembled() {
			m.dialLifeline(rank)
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

// owesDial reports whether the making of the communicator waits for this rank to reach another.
func (m *Monitor) owesDial(rank int) bool {
	w := m.watcher(rank)
	return w.owesDial || !m.ready && w.lifeline.conn == nil && m.machine.DialsLifeline(rank)
}

// dialLimit bounds one round of attempts to reach a rank. It leaves time for a handshake on crowded cores,
// and ends before the shorter silence limit, so that a failure can list the addresses that were tried.
func (m *Monitor) dialLimit() time.Duration { return min(m.Limits.Repairable*3/4, longestDial) }

// late reports whether a rank has missed enough heartbeats that a new connection to it is worth a try.
func (m *Monitor) late(rank int) bool {
	if m.machine.QuietFor(rank) <= m.Limits.Suspicion/3 {
		return false
	}
	if m.Peers[rank].Network != m.Peers[m.Rank].Network {
		return true
	}
	// Loopback has no other path to try. Unless it has dropped packets, dialing would only add to the load that makes the rank late.
	return m.everyEdge(func(e *edge) bool { return e.rank != rank || sys.Retransmitting(socketOf(e.conn)) })
}

// redial reaches for a rank to which there is no connection, or only a quiet one.
// That one is kept meanwhile: a stopped rank will find its fate there when it wakes.
func (m *Monitor) redial(rank int) {
	w := m.watcher(rank)
	if !w.watching || w.dialing || m.machine.Gone(rank) || m.departed(m.Rank) {
		return
	}
	connected := !m.everyEdge(func(e *edge) bool { return e.rank != rank })
	if connected && !w.owesDial && !m.late(rank) {
		return
	}
	w.dialing = true
	// Only the known address can show a death, since others may never answer. But it may be the one that has failed.
	w.pinned = w.address.IsValid() && !connected && (w.dialErr == nil || !w.pinned)
	at, limit := netip.AddrPort{}, m.dialLimit()
	attemptLimit := limit
	if w.pinned {
		at, limit, attemptLimit = w.address, limit/3, firstProbe
	}
	m.running.Go(func() {
		ctx, cancel := context.WithTimeout(m.ctx, limit)
		defer cancel()
		conn, err := socket.Retry(ctx, func() (net.Conn, error) {
			attempt, cancel := context.WithTimeout(ctx, attemptLimit)
			defer cancel()
			attemptLimit = min(2*attemptLimit, limit)
			return m.Dial(attempt, rank, wire.Monitor, 0, at)
		})
		m.mu.Lock()
		defer m.mu.Unlock()
		w.dialing, w.dialErr = false, err
		switch {
		case err == nil:
			w.owesDial, w.vanishedAt = false, time.Time{}
			m.connect(rank, conn, true)
			m.stir()
		case socket.Refused(err) && !m.machine.Gone(rank):
			m.refused(rank, w)
		}
	})
}

// refused handles a port that refuses connections. A firewall can forge that, so by itself it ends no job that runs.
func (m *Monitor) refused(rank int, w *watcher) {
	m.machine.Refused(sys.Uptime(), rank)
	m.failIfDead(rank)
	switch {
	case !m.ready:
		// There may be no lifeline yet. This rank will now vote no, so that nobody gets the communicator.
		m.fail(&failure.Notice{Cause: failure.Died, Rank: rank, Detail: w.dialErr.Error()})
	case !w.heard && w.vanishedAt.IsZero():
		w.vanishedAt = time.Now()
	}
	m.note()
}

func (m *Monitor) failIfDead(rank int) {
	if m.machine.SawDie(rank) {
		m.fail(&failure.Notice{Cause: failure.Died, Rank: rank, Detail: fmt.Sprintf("rank %d saw its process end", m.Rank)})
	}
}

// hasVanished reports whether a rank that was never heard has refused connections for so long that it must have closed.
func (m *Monitor) hasVanished(rank int) bool {
	if m.Peers[rank].Network != m.Peers[m.Rank].Network {
		return m.machine.Quiet(rank) // or else a firewall's refusals would end the job before the silence limit
	}
	return time.Since(m.watcher(rank).vanishedAt) > vanishedWait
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
	m.updateLimit()
	m.settleExclusion(false)
	m.machine.Tick(sys.Uptime())
	m.beat()
	m.auditAll()
	for rank := range m.machine.Watched() {
		switch w := m.watcher(rank); {
		case m.state.Vanished.Has(rank):
		case w.heard || w.vanishedAt.IsZero():
			m.judge(rank)
		case m.hasVanished(rank):
			m.state.Vanished = m.state.Vanished.With(rank)
			m.changed()
		}
		m.redial(rank)
	}
	for rank, w := range m.watchers {
		switch {
		case m.machine.Gone(rank):
			m.clear(rank, "")
		case !m.ready || w.heard && m.machine.QuietFor(rank) <= 2*m.interval:
			m.dialLifeline(rank)
		}
	}
	m.note()
}
