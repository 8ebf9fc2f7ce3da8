package link

import (
	"context"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/transport/tcp"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Config describes a Set.
type Config struct {
	Rank       int
	Stall      time.Duration // how long a connection may leave a frame unacknowledged in silence before it is replaced
	Patience   time.Duration // the same for a stream whose network is congested or dead, if there is no way around
	ReplaySize int           // bytes in each link's replay ring
	Log        *slog.Logger

	// Limit returns how long a Build or a recovery may take. The answer may shrink over time. It must not block.
	Limit func() time.Duration

	// Providers make streams that are faster than TCP, the preferred one first. The set closes them.
	Providers []transport.Provider

	// Allowed returns the transports that the link to a peer may use, each of which is TCP or has a provider.
	// Both ends must get the same answer.
	Allowed func(peer int) kind.Set

	// Dial makes one attempt to reach a peer's Accept.
	Dial func(ctx context.Context, peer int) (net.Conn, error)

	// Ready hands a link, which is a [Conn], to its user. It is called once for a peer, whichever end dialed.
	// Wake asks the user to call a link, which has news that its descriptor would not show.
	// Both may run under the link's lock, so neither may block or call the link.
	Ready func(peer int, conn transport.Conn)
	Wake  func(peer int)

	// Suspicious, unless it is nil, says whether a link that has been stuck for that long is worth a warning. It must not block.
	Suspicious func(lasted time.Duration) bool

	// Halted reports that the links will never be used again, so that their silence means nothing.
	Halted func() bool
}

// Set is the links of one rank. It is safe for concurrent use.
type Set struct {
	Config
	life        context.Context // ends with Close
	end         context.CancelFunc
	running     sync.WaitGroup // the goroutines that dial, log and watch
	watchdog    watchdog
	warnOfRails sync.Once

	mu    sync.Mutex
	links map[int]*Link // by peer; guarded by mu
}

// NewSet returns a set with no links. Close releases it.
func NewSet(config Config) *Set {
	s := &Set{Config: config, links: make(map[int]*Link)}
	s.life, s.end = context.WithCancel(context.Background())
	process.add(s)
	return s
}

// longestAttempt leaves time for a handshake on oversubscribed cores.
const longestAttempt = 10 * time.Second

// attemptLimit bounds one attempt to connect, since a path may fall silent in the middle of it.
func (s *Set) attemptLimit() time.Duration { return min(s.Limit()/2, longestAttempt) }

func (s *Set) all() []*Link {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Values(s.links), func(a, b *Link) int { return a.peer - b.peer })
}

// find returns the link to a peer, or nil if there has been none.
func (s *Set) find(peer int) *Link {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.links[peer]
}

// lockLink returns the link to a peer with its lock held, and makes it if need be. It returns nil if the set is closed.
func (s *Set) lockLink(peer int) *Link {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life.Err() != nil {
		return nil
	}
	l := s.links[peer]
	if l == nil {
		l = &Link{set: s, peer: peer, began: time.Now(), settled: make(chan struct{}), conn: tcp.New(s.ReplaySize)}
		s.links[peer] = l
	}
	l.mu.Lock()
	return l
}

// Build connects to a batch of peers. It skips those that are linked, dials all the others at once, and
// waits for them under one deadline. It returns the error of each peer that could not be reached.
func (s *Set) Build(peers []int) map[int]error {
	failures := make(map[int]error)
	began := time.Now()
	var awaited []*Link
	for _, peer := range peers {
		l := s.lockLink(peer)
		if l == nil {
			failures[peer] = net.ErrClosed
			continue
		}
		awaited = append(awaited, l)
		if l.state == Connecting && l.stopDialing == nil {
			l.began = began
			l.ticks = 0
			l.startDialing()
		}
		l.mu.Unlock()
	}
	for _, l := range awaited {
		<-l.settled // a link that another batch is dialing has an earlier deadline
		if l.Info().Link.Successes == 0 {
			failures[l.peer] = l.Err()
		}
	}
	return failures
}

// Accept takes over a connection that a peer dialed.
func (s *Set) Accept(peer int, conn net.Conn) {
	defer conn.Close()
	ctx, cancel := context.WithTimeout(s.life, s.attemptLimit())
	defer cancel()
	var r request
	var p path
	defer p.discard()
	err := socket.WithContext(ctx, conn, func() (err error) {
		if p, err = s.connect(ctx, conn, transport.Terms{Peer: peer}); err != nil {
			return err
		}
		return wire.Read(conn, &r)
	})
	if err != nil {
		return
	}
	if l := s.lockLink(peer); l != nil {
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
	for _, provider := range s.Providers {
		provider.Close()
	}
	process.retire(s)
}
