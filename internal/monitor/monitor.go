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
	// Departed says that a rank has closed the communicator.
	Departed(rank int)
	// Fail says that the communicator has failed.
	Fail(*failure.Notice)
}

// Config describes a rank to its Monitor.
type Config struct {
	Rank         int
	Peers        topo.PeerTable
	Founders     int // as in member.Config
	RanksPerCore int // the most on any machine
	History      *operation.History
	Limits       liveness.Limits
	Log          *slog.Logger
	// Endpoint is listening and has not been started. The Monitor starts it, and [Monitor.Close] closes it.
	Endpoint *liveness.Endpoint
	// Dial is as in liveness.Config.
	Dial func(ctx context.Context, rank int, purpose wire.Purpose, epoch uint64, at netip.AddrPort) (net.Conn, error)
}

// Monitor is one rank's part in watching a communicator. It is safe for concurrent use.
type Monitor struct {
	Config
	betweenHosts bool          // some rank is in another network namespace
	interval     time.Duration // between heartbeats, and between ticks
	ancestry     []*ancestor   // oldest first, and ending with this communicator
	ctx          context.Context
	stop         context.CancelFunc
	background   sync.WaitGroup // goroutines that are started under the lock, before ctx ends

	timer         *time.Timer
	tickScheduled atomic.Bool
	suspicionAt   atomic.Int64 // the uptime at which state.Suspicions last rose

	mu         sync.Mutex // guards the rest
	machine    *member.Machine
	state      state
	neighbours map[int]*neighbour
	waiters    []*waiter

	version        uint64  // rises with each change to the machine or the state
	machineVersion uint64  // the machine's own, at the last change
	announced      state   // the state at the last change
	outgoing       message // is reused, so that a steady job makes little garbage

	listener   Listener
	departures member.Set // those that the listener has been told of
	voted      bool       // this rank has voted on the communicator's creation
	excluded   exclusion  // the ranks that this one has left out of a Shrink
	queries    queryResults
}

// neighbour is a rank that this one watches, or has heard from.
type neighbour struct {
	rank   int
	status liveness.Status // as it was last observed
	contact
	outbox
	comparison
}

// New starts to watch a rank's neighbours. parent is nil for a rank that has none.
func New(config Config, parent *Monitor) *Monitor {
	m := &Monitor{Config: config, version: 1, neighbours: make(map[int]*neighbour)}
	m.ctx, m.stop = context.WithCancel(context.Background())
	m.mu.Lock()
	defer m.mu.Unlock()

	rules := member.Config{Rank: m.Rank, Size: m.size(), Founders: m.Founders}
	shortestLimit := m.Limits.Suspicion
	for i := range m.Peers {
		shortestLimit = min(shortestLimit, m.Peers[i].Silence)
		rules.Strict = rules.Strict || m.Peers[i].Strict
		m.betweenHosts = m.betweenHosts || !m.sameNetwork(i)
	}
	// With a hundred ranks to a core, heartbeats at the usual rate would take most of it. So beyond forty they slow down.
	oversubscribed := min(time.Duration(m.RanksPerCore)*6*time.Millisecond, shortestLimit/4)
	m.interval = max(liveness.HeartbeatInterval(shortestLimit), oversubscribed)
	rules.Interval = m.interval
	m.machine = member.New(rules, sys.Uptime())

	m.startTicks()
	m.inherit(parent)
	m.updateLimit()
	m.Endpoint.Start(liveness.Config{Peers: m.Peers, Limits: m.Limits, Interval: m.interval, Handler: (*handler)(m), Dial: m.Dial})
	m.afterEvent()
	return m
}

func (m *Monitor) size() int { return len(m.Peers) }

func (m *Monitor) closed() bool { return m.ctx.Err() != nil }

func (m *Monitor) departed(rank int) bool { return m.machine.Left().Has(rank) }

func (m *Monitor) sameNetwork(rank int) bool { return m.Peers[rank].Network == m.Peers[m.Rank].Network }

// neighbour makes a rank a neighbour, if it is not one yet.
func (m *Monitor) neighbour(rank int) *neighbour {
	if m.neighbours[rank] == nil {
		m.neighbours[rank] = &neighbour{rank: rank}
	}
	return m.neighbours[rank]
}

// afterEvent does what the machine asks of its owner. It is called under the lock, after every event that the machine is given.
func (m *Monitor) afterEvent() {
	m.updateWatched()
	for _, rank := range slices.Collect(m.machine.ToRevoke()) {
		m.Endpoint.Revoke(rank)
		m.observe(m.neighbour(rank))
	}
	if m.machineVersion != m.machine.Version() {
		m.changed()
	}
	if m.machine.NeedsTick() {
		m.scheduleTick()
	}
	m.wakeWaiters()
}

// waiter is a goroutine in await.
type waiter struct {
	met   func() bool
	woken chan struct{}
}

// wakeWaiters wakes only the waiters whose condition holds, since most messages change nothing for them.
func (m *Monitor) wakeWaiters() {
	m.waiters = slices.DeleteFunc(m.waiters, func(w *waiter) bool {
		met := w.met()
		if met {
			close(w.woken)
		}
		return met
	})
}

// await lets go of the lock until a condition is met, and then reports true. It reports false if ctx ends first.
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

// awaitFor is await for some time at most, or until the Monitor is closed.
func (m *Monitor) awaitFor(limit time.Duration, met func() bool) bool {
	ctx, cancel := context.WithTimeout(m.ctx, limit)
	defer cancel()
	return m.await(ctx, met)
}
