package link

import (
	"context"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/tcp"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Config describes a Set.
type Config struct {
	Rank       int
	Limit      func() time.Duration // for a whole batch, and for a recovery; it may shorten, and must not block
	Stall      time.Duration        // how long a connection may leave a frame unacknowledged in silence
	ReplaySize int                  // of each link
	Faults     inject.Site
	RDMA       verbs.Endpoint
	// Allowed says which transports the link to a peer may use. Both ends get the same answer.
	Allowed func(peer int) (tcp, rdma bool)
	Log     *slog.Logger
	// Dial makes one attempt to reach a peer's Accept.
	Dial func(ctx context.Context, peer int) (net.Conn, error)
	// Ready takes over a link. It is called once for a peer, whichever end dialed.
	Ready func(peer int, conn transport.Conn)
	// Wake says that a link has news that its descriptor would not show.
	// Neither function may block, or call the link.
	Wake func(peer int)
	// Suspicious, unless it is nil, says whether a link that has been stuck for that long is worth a warning. It must not block.
	Suspicious func(lasted time.Duration) bool
	// Halted reports that the links will be used no more, so that their silence means nothing.
	Halted func() bool
}

// Set is the links of one rank. It is safe for concurrent use.
type Set struct {
	Config
	life        context.Context
	end         context.CancelFunc
	running     sync.WaitGroup
	warnOfRails sync.Once

	mu    sync.Mutex
	links map[int]*Link
}

// NewSet returns a set with no links. Close releases it.
func NewSet(config Config) *Set {
	s := &Set{Config: config, links: make(map[int]*Link)}
	s.life, s.end = context.WithCancel(context.Background())
	process.add(s)
	return s
}

func (s *Set) interval() time.Duration { return s.Stall / ticksToStall }

// longestAttempt leaves time for a handshake on crowded cores.
const longestAttempt = 10 * time.Second

// attemptLimit bounds one attempt to connect, since a path may fall silent in the middle of it.
func (s *Set) attemptLimit() time.Duration { return min(s.Limit()/2, longestAttempt) }

func (s *Set) keepTime() {
	for socket.Sleep(s.life, s.interval()) {
		if s.Halted() {
			return
		}
		for _, l := range s.all() {
			l.tick()
		}
	}
}

func (s *Set) all() []*Link {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Values(s.links), func(a, b *Link) int { return a.peer - b.peer })
}

// link returns the link to a peer, locked; or nil if the set is closed.
func (s *Set) link(peer int) *Link {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life.Err() != nil {
		return nil
	}
	if len(s.links) == 0 {
		s.running.Go(s.keepTime)
	}
	l := s.links[peer]
	if l == nil {
		l = &Link{set: s, peer: peer, began: time.Now(), settled: make(chan struct{}), conn: tcp.New(s.ReplaySize)}
		l.wake = func() { s.Wake(peer) }
		s.links[peer] = l
	}
	l.mu.Lock()
	return l
}

// Build skips the peers that are linked, starts all the others at once, and
// waits for them under one deadline. It returns why each that failed did.
func (s *Set) Build(peers []int) map[int]error {
	failures, began := make(map[int]error), time.Now()
	var awaited []*Link
	for _, peer := range peers {
		l := s.link(peer)
		if l == nil {
			failures[peer] = net.ErrClosed
			continue
		}
		if awaited = append(awaited, l); l.state == Connecting && l.stopReaching == nil {
			l.began, l.ticks = began, 0
			l.reach()
		}
		l.mu.Unlock()
	}
	for _, l := range awaited {
		if <-l.settled; l.Info().Link.Successes == 0 { // another batch's link has an earlier deadline
			failures[l.peer] = l.Err()
		}
	}
	return failures
}

// Accept takes a connection that a peer dialed.
func (s *Set) Accept(peer int, conn net.Conn) {
	defer conn.Close()
	ctx, cancel := context.WithTimeout(s.life, s.attemptLimit())
	defer cancel()
	var r request
	var p path
	defer p.discard()
	if s.Faults.Refuses(inject.TCP, peer) || socket.WithContext(ctx, conn, func() (err error) {
		if p, err = s.lay(conn, peer, false); err != nil {
			return err
		}
		return wire.Read(conn, &r)
	}) != nil {
		return
	}
	if l := s.link(peer); l != nil {
		defer l.mu.Unlock()
		l.accept(&p, &r)
	}
}

// Close closes, by force, the links that are still open.
func (s *Set) Close() {
	s.mu.Lock()
	s.end()
	s.mu.Unlock()
	for _, l := range s.all() {
		l.Close()
	}
	s.running.Wait()
	process.retire(s)
}
