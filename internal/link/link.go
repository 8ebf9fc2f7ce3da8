// Package link builds a rank's links to other hosts, in batches and on demand.
package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/port"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/tcp"
)

// Either end may dial, and the acceptor answers with one byte. If both dial at
// once, the lower rank's connection is the one kept.
const (
	kept    = 'k'
	crossed = 'x'
)

var errNeverDialed = errors.New("it said that it was dialing this rank, but no connection came")

// Config describes a Set.
type Config struct {
	Rank       int
	Limit      time.Duration // for a whole batch
	ReplaySize int           // of each link
	// Dial makes one attempt to reach a peer's Accept.
	Dial func(ctx context.Context, peer int) (net.Conn, error)
	// Ready takes over a link. It is called once for a peer, whichever end dialed.
	Ready func(peer int, conn transport.Conn)
}

// Set is the links of one rank. It is safe for concurrent use.
type Set struct {
	Config
	mu    sync.Mutex
	links map[int]*link
}

// link is connecting until it is settled, and then ready or failed. One that fails is forgotten.
type link struct {
	claimed bool // a connection has been chosen
	settled chan struct{}
	err     error // valid once settled
}

// NewSet returns a set with no links.
func NewSet(config Config) *Set { return &Set{Config: config, links: make(map[int]*link)} }

// Build skips the peers that are linked, starts all the others at once, and
// waits for them under one deadline. It returns why each that failed did.
func (s *Set) Build(ctx context.Context, peers []int) map[int]error {
	ctx, cancel := context.WithTimeout(ctx, s.Limit)
	defer cancel()
	var dialing sync.WaitGroup
	awaited := make(map[int]*link)
	s.mu.Lock()
	for _, peer := range peers {
		l, begun := s.entry(peer)
		if awaited[peer] = l; !begun {
			dialing.Go(func() { s.connect(ctx, peer, l) })
		}
	}
	s.mu.Unlock()
	failures := make(map[int]error)
	for peer, l := range awaited {
		if <-l.settled; l.err != nil { // another batch's link has an earlier deadline
			failures[peer] = l.err
		}
	}
	cancel()
	dialing.Wait()
	return failures
}

func (s *Set) entry(peer int) (l *link, existed bool) {
	if l, existed = s.links[peer]; !existed {
		l = &link{settled: make(chan struct{})}
		s.links[peer] = l
	}
	return l, existed
}

func (s *Set) connect(ctx context.Context, peer int, l *link) {
	var answer [1]byte
	conn, err := port.Persist(ctx, func() (net.Conn, error) {
		conn, err := s.Dial(ctx, peer)
		if err != nil {
			return nil, err
		}
		if err := port.Within(ctx, conn, func() error { _, err := io.ReadFull(conn, answer[:]); return err }); err != nil {
			return nil, tried(conn, err)
		}
		return conn, nil
	})
	if err == nil && answer[0] == crossed {
		_ = conn.Close()
		select {
		case <-l.settled:
		case <-ctx.Done():
		}
		conn, err = nil, tried(conn, errNeverDialed)
	}
	s.mu.Lock()
	first := !l.claimed
	l.claimed = true
	s.mu.Unlock()
	if first {
		s.settle(peer, l, conn, err)
	} else if err == nil {
		_ = conn.Close()
	}
}

// tried names the address of a connection that came to nothing, as a failed dial would.
func tried(conn net.Conn, err error) error {
	return fmt.Errorf("tried %v (%w)", conn.RemoteAddr(), err)
}

// Accept takes a connection that a peer dialed.
func (s *Set) Accept(peer int, conn net.Conn) {
	s.mu.Lock()
	l, begun := s.entry(peer)
	keep := !l.claimed && (!begun || peer < s.Rank)
	l.claimed = l.claimed || keep
	s.mu.Unlock()
	if !keep {
		_, _ = conn.Write([]byte{crossed})
		_ = conn.Close()
		return
	}
	_, _ = conn.Write([]byte{kept}) // if this fails, so will the link's first use
	s.settle(peer, l, conn, nil)
}

func (s *Set) settle(peer int, l *link, conn net.Conn, err error) {
	if err == nil {
		var framed *tcp.Conn
		if framed, err = tcp.New(conn.(*net.TCPConn), s.ReplaySize); err == nil {
			s.Ready(peer, framed)
		}
	}
	if l.err = err; err != nil {
		s.mu.Lock()
		delete(s.links, peer)
		s.mu.Unlock()
	}
	close(l.settled)
}
