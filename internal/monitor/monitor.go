package monitor

import (
	"context"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/liveness"
	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Listener hears what a Monitor learns. Its methods must not block or call the Monitor.
type Listener interface {
	Departed(rank int)
	Fail(*failure.Notice)
}

// Config describes a rank to its Monitor.
type Config struct {
	Rank         int
	Peers        topo.PeerTable
	Founders     int // as in member.Config
	RanksPerCore int // the most ranks to a core, on any machine
	History      *operation.History
	Limits       liveness.Limits
	Log          *slog.Logger
	// Dial makes one attempt to reach a rank's Accept or AcceptLifeline: at one address, or at any if that is zero.
	Dial func(ctx context.Context, rank int, purpose wire.Purpose, number uint64, at netip.AddrPort) (net.Conn, error)
}

// Monitor is one rank's part in keeping watch. It gives a member.Machine its
// sockets and its clock, and spreads failures, roll calls and the latest call
// along the same connections.
//
// It is safe for concurrent use.
type Monitor struct {
	Config
	betweenHosts bool // some rank is in another network namespace
	interval     time.Duration
	ancestry     []*ancestor // oldest first, and ending with this communicator
	ctx          context.Context
	stop         context.CancelFunc
	running      sync.WaitGroup

	mu         sync.Mutex
	machine    *member.Machine
	noted      uint64 // the machine's version at the last change
	state      state
	shared     state  // as the neighbours were last roused for
	version    uint64 // of the machine and the state together
	waiters    []*waiter
	edges      map[*edge]struct{}
	watchers   map[int]*watcher
	calls      map[int][]operation.Record // the last heard from each neighbour
	listener   Listener
	told       member.Set // departures that the listener knows of
	rolls      int        // roll calls seen through to their end
	absent     []int      // from the last of those
	rollDone   bool
	ready      bool         // this rank has voted in the Assembly
	excluded   exclusion    // by this rank
	troubledAt atomic.Int64 // the uptime at which state.Troubles last rose
}

const (
	// spreadLimit bounds the wait for news to leave this process.
	spreadLimit = 200 * time.Millisecond
	// StragglerQueryLimit is how long a rank that gives up waits for the others to say whether they have arrived.
	StragglerQueryLimit = 500 * time.Millisecond
	// farewellLimit bounds the wait for neighbours to answer a goodbye.
	farewellLimit = time.Second
)

// New starts watching. Close stops it. Parent is nil for a rank that has none.
func New(config Config, parent *Monitor) *Monitor {
	m := &Monitor{
		Config: config, version: 1,
		edges: make(map[*edge]struct{}), watchers: make(map[int]*watcher), calls: make(map[int][]operation.Record),
	}
	if parent != nil {
		m.ancestry = parent.ancestorsOfChild()
	}
	m.ancestry = append(m.ancestry, new(ancestor))
	m.state.Repairable = m.Repairable()
	rules := member.Config{Rank: m.Rank, Size: m.size(), Founders: m.Founders, Silence: m.SilenceLimit()}
	least := m.Limits.Suspicion
	for i := range m.Peers {
		least, rules.Strict = min(least, m.Peers[i].Silence), rules.Strict || m.Peers[i].Strict
		m.betweenHosts = m.betweenHosts || m.Peers[i].Network != m.Peers[m.Rank].Network
	}
	// With a hundred ranks to a core, heartbeats at the usual rate would take most of it.
	m.interval = max(liveness.HeartbeatInterval(least), min(time.Duration(m.RanksPerCore)*6*time.Millisecond, least/4))
	rules.Interval = m.interval
	m.machine = member.New(rules, sys.Uptime())
	m.ctx, m.stop = context.WithCancel(context.Background())
	m.mu.Lock()
	defer m.mu.Unlock()
	m.note()
	m.running.Go(m.keepTime)
	return m
}

func (m *Monitor) size() int { return len(m.Peers) }

func (m *Monitor) departed(rank int) bool { return m.machine.Left().Has(rank) }

// note is called, under the lock, after the machine has had an event.
func (m *Monitor) note() {
	for _, rank := range slices.Collect(m.machine.ToRevoke()) {
		m.revokeLifeline(rank)
	}
	if m.noted != m.machine.Version() {
		m.changed()
	}
	m.chooseWatched()
	m.stir()
}

// changed is called, under the lock, after any change to the state.
func (m *Monitor) changed() {
	roll, departed := &m.state.Roll, m.machine.Left().Union(m.state.Vanished)
	if roll.Number > 0 && !roll.Answered.Has(m.Rank) {
		if roll.Answered = roll.Answered.With(m.Rank); m.History.Latest() >= roll.Seq {
			roll.Arrived = roll.Arrived.With(m.Rank)
		}
		m.rollDone = false
	}
	if roll.Number > 0 && !m.rollDone && roll.Answered.Union(departed).Count() >= m.size() {
		m.rollDone, m.absent = true, slices.Collect(roll.Arrived.Outside(m.size()))
		m.rolls++
	}
	if m.listener != nil && m.state.Failure == nil && m.told != departed {
		for rank := range m.told.Outside(m.size()) {
			if departed.Has(rank) {
				m.listener.Departed(rank)
			}
		}
		m.told = departed
	}
	m.version, m.noted = m.version+1, m.machine.Version()
	for e := range m.edges {
		if m.state != m.shared || m.machine.Owed(e.rank) > e.told {
			e.beat()
		}
	}
	m.shared = m.state
	m.stir()
}

// waiter is a goroutine in await.
type waiter struct {
	met   func() bool
	woken chan struct{}
}

// stir wakes only the waiters whose condition holds, since most heartbeats change nothing for them.
func (m *Monitor) stir() {
	m.waiters = slices.DeleteFunc(m.waiters, func(w *waiter) bool {
		met := w.met()
		if met {
			close(w.woken)
		}
		return met
	})
}

// await waits, with the lock let go, until met or ctx ends, and reports which.
func (m *Monitor) await(ctx context.Context, met func() bool) bool {
	for !met() {
		if ctx.Err() != nil {
			return false
		}
		own := &waiter{met, make(chan struct{})}
		m.waiters = append(m.waiters, own)
		m.mu.Unlock()
		select {
		case <-own.woken:
		case <-ctx.Done():
		}
		m.mu.Lock()
		m.waiters = slices.DeleteFunc(m.waiters, func(w *waiter) bool { return w == own })
	}
	return true
}

func (m *Monitor) awaitFor(limit time.Duration, met func() bool) {
	ctx, cancel := context.WithTimeout(m.ctx, limit)
	defer cancel()
	m.await(ctx, met)
}

func (m *Monitor) everyEdge(so func(*edge) bool) bool {
	for e := range m.edges {
		if !so(e) {
			return false
		}
	}
	return true
}

// hasBidFarewell reports whether a neighbour has answered this rank's goodbye, or is not expected to.
func (m *Monitor) hasBidFarewell(e *edge) bool {
	f := m.state.Failure
	return e.saidFarewell || m.machine.Lost(e.rank) || f != nil && f.Cause == failure.Silent && f.Rank == e.rank
}

// spread waits until the present state has been written to every neighbour.
func (m *Monitor) spread(limit time.Duration) {
	version := m.version
	for e := range m.edges {
		if e.sent < version {
			e.beat()
		}
	}
	m.awaitFor(limit, func() bool { return m.everyEdge(func(e *edge) bool { return e.written >= version }) })
}

// fail records a failure. The listener hears of it only once the neighbours
// have: a rank may well exit on the news, and would then be blamed in its place.
func (m *Monitor) fail(notice *failure.Notice) {
	if m.state.Failure != nil || m.ctx.Err() != nil {
		return
	}
	m.state.Failure = notice
	m.settleExclusion(true)
	m.updateLimit()
	m.changed()
	m.running.Go(func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.spread(spreadLimit); m.listener != nil {
			m.listener.Fail(notice)
		}
	})
}

// Broadcast tells all ranks of a failure, unless one is known already.
func (m *Monitor) Broadcast(notice *failure.Notice) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fail(notice)
	m.spread(spreadLimit)
}

// Failure returns the first failure known here, or nil.
func (m *Monitor) Failure() *failure.Notice {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.state.Failure
}

// Subscribe tells a listener all that is known, and from then on all that is learnt.
func (m *Monitor) Subscribe(listener Listener) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.listener = listener; m.state.Failure != nil {
		listener.Fail(m.state.Failure)
	} else if m.machine.Left() != "" {
		m.changed()
	}
}

// Stragglers returns the ranks that have not reached a collective, or do not say so within limit.
func (m *Monitor) Stragglers(seq uint64, limit time.Duration) []int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.rollCall(seq, limit)
}

func (m *Monitor) rollCall(seq uint64, limit time.Duration) []int {
	roll, rolls := &m.state.Roll, m.rolls
	if roll.Number == 0 || roll.Seq != seq || m.rollDone {
		roll.merge(&rollCall{Number: roll.Number + 1, Seq: seq})
		m.changed()
	}
	if m.awaitFor(limit, func() bool { return m.rolls > rolls }); m.rolls > rolls {
		return slices.Clone(m.absent)
	}
	m.rollDone = true // so that the next one asks afresh
	return slices.Collect(roll.Arrived.Outside(m.size()))
}

// CheckMismatch compares ledgers without waiting for the next heartbeat, and returns a mismatch if one is known.
func (m *Monitor) CheckMismatch() *failure.Notice {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.auditAll()
	m.beat()
	if f := m.state.Failure; f != nil && f.Cause == failure.Mismatched {
		return f
	}
	return nil
}

// Leave says goodbye, so that the others decide without this rank. It still has to be closed.
func (m *Monitor) Leave() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.leave()
	m.spread(spreadLimit)
}

func (m *Monitor) leave() {
	m.settleExclusion(true)
	m.machine.Leave(sys.Uptime())
	m.note()
}

// Close says goodbye, and stops. The neighbours' answers may still bring a failure.
func (m *Monitor) Close() {
	m.mu.Lock()
	m.listener = nil
	m.auditAll()
	m.leave()
	limit := min(m.Limits.Suspicion, farewellLimit)
	m.spread(limit)
	if m.state.Failure != nil {
		limit = spreadLimit
	}
	m.awaitFor(limit, func() bool { return m.everyEdge(m.hasBidFarewell) })
	m.spread(spreadLimit)
	m.stop()
	for e := range m.edges {
		_ = e.conn.Close()
	}
	for rank := range m.watchers {
		m.releaseLifeline(rank) // so that a goodbye that is held up is not overtaken by the proof of a death
		m.clear(rank, "")
	}
	m.own().closed.Store(true)
	m.mu.Unlock()
	m.running.Wait()
}

// EvictionNotice returns, after Close, a heartbeat that tells an evicted rank of its
// fate; or nil if there is none that may come asking.
func (m *Monitor) EvictionNotice() []byte {
	m.mu.Lock()
	defer m.mu.Unlock()
	for rank := range m.size() {
		if rank != m.Rank && m.machine.Evicted(rank) && !m.machine.Gone(rank) {
			h := heartbeat{Message: m.machine.Message(rank), State: &m.state}
			h.Lifeline = 0 // it is for any rank
			return wire.Append(nil, &h)
		}
	}
	return nil
}
