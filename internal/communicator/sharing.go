package communicator

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"syscall"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// sharing gets the ranks of a host one segment, during Init. The first of them
// makes it, and the others fetch it over a Unix socket, which proves that they
// really are on one host. Nothing has a name in any file system.
type sharing struct {
	*Communicator
	door    *socket.Port  // nil if this rank shares nothing
	created chan struct{} // closed once descriptors is set, or known never to be

	mu          sync.Mutex // one fetch at a time, since descriptors in flight are limited
	descriptors shm.Descriptors
}

func socketName(token uint64) string { return fmt.Sprintf("@tutti-%016x", hashOf(fmt.Sprint(token))) }

// prepareSharing listens before any peer can know where, or strikes shared memory from the card.
func (c *Communicator) prepareSharing(card *topo.PeerInfo) *sharing {
	s := &sharing{Communicator: c, created: make(chan struct{})}
	if card.Host == 0 {
		return s
	}
	var err error
	if s.door, err = socket.OpenAt("unix", socketName(card.Token)); err != nil {
		c.settings.Log.Warn("tutti: cannot share memory", "rank", c.rank, "error", err)
		card.Host = 0
		return s
	}
	s.door.Handle(c.route(wire.Segment), c.secret, c.whenReady(s.created, s.hand))
	return s
}

func (s *sharing) hand(_ int, conn net.Conn) {
	defer conn.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	ctx, cancel := context.WithTimeout(s.lifetime, s.settings.Suspicion())
	defer cancel()
	_ = socket.WithContext(ctx, conn, func() error { return s.descriptors.Send(conn.(*net.UnixConn)) }) // the peer reports it
}

// attach returns this rank's view of its host's segment, or nil if it is alone there.
func (s *sharing) attach(ctx context.Context) (*shm.Segment, error) {
	host, sockets := s.topology.HostOf(s.rank), len(s.topology.Hosts) > 1
	if len(host) == 1 {
		return nil, nil
	}
	if host[0] == s.rank {
		defer close(s.created)
		var err error
		if s.descriptors, err = shm.Create(len(host), sockets); err != nil {
			return nil, err
		}
		return s.descriptors.Map(len(host), 0)
	}
	// A fetch fails if either rank is paused, so only the monitor can say that the first rank has failed.
	for failures := 0; ; {
		attempt, cancel := context.WithTimeout(ctx, s.settings.Suspicion())
		segment, err := s.fetch(attempt, host, sockets)
		if attempt.Err() == nil {
			failures++
		}
		cancel()
		if err == nil || failures == maxFetches || ctx.Err() != nil || s.monitor.Failure() != nil {
			return segment, err
		}
	}
}

// maxFetches is how many may fail within their time before the host does without shared memory.
const maxFetches = 3

func (s *sharing) fetch(ctx context.Context, host []int, sockets bool) (*shm.Segment, error) {
	conn, err := socket.DialUnix(ctx, socketName(s.peers[host[0]].Token), s.target(host[0], wire.Segment))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	var fetched shm.Descriptors
	err = socket.WithContext(ctx, conn, func() (err error) {
		fetched, err = shm.Receive(conn, len(host), sockets)
		return err
	})
	defer fetched.Close()
	if err != nil {
		return nil, err
	}
	return fetched.Map(len(host), s.topology.Index(s.rank))
}

// hungUp reports whether a fetch failed because the first rank has died or had no segment, either of which is reported elsewhere.
func hungUp(err error) bool {
	return slices.ContainsFunc([]error{syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE, io.EOF}, func(end error) bool { return errors.Is(err, end) })
}

func (s *sharing) close() {
	if s.door != nil {
		s.door.Close()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.descriptors.Close()
	s.descriptors = nil
}
