package bootstrap

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// SegmentExchange gives the ranks of a host one shared memory segment. The host's first rank makes it, and the others fetch its
// descriptors over an abstract Unix socket, which proves that they really are on one host. Nothing has a name in any file system.
type SegmentExchange struct {
	lifetime context.Context // ends the fetches that this rank is serving
	port     *socket.Port    // nil unless Listen has succeeded

	created chan struct{} // the host's first rank closes it once it has made the segment, or has failed to
	timeout time.Duration // for one fetch; set before created is closed

	mu          sync.Mutex // guards descriptors, and serves one fetch at a time, since the kernel limits descriptors in flight
	descriptors shm.Descriptors
}

// NewSegmentExchange returns an exchange, which must be closed.
func NewSegmentExchange(lifetime context.Context) *SegmentExchange {
	return &SegmentExchange{lifetime: lifetime, created: make(chan struct{})}
}

func segmentSocket(token uint64) string {
	return fmt.Sprintf("@tutti-%016x", hashOf(fmt.Sprint(token)))
}

// Admit returns a handler that holds a connection until ready is closed, and then accepts it if it is from a member.
type Admit func(ready <-chan struct{}, accept func(peer int, conn net.Conn)) socket.Handler

// Listen opens this rank's socket. Every rank does so before it registers, since none knows yet whether it is its host's first.
func (x *SegmentExchange) Listen(route wire.Route, secret wire.Secret, admit Admit) error {
	port, err := socket.OpenAt("unix", segmentSocket(route.Token))
	if err != nil {
		return err
	}
	x.port = port
	port.Handle(route, secret, admit(x.created, x.serve))
	return nil
}

func (x *SegmentExchange) serve(_ int, conn net.Conn) {
	defer conn.Close()
	x.mu.Lock()
	defer x.mu.Unlock()
	ctx, cancel := context.WithTimeout(x.lifetime, x.timeout)
	defer cancel()
	_ = socket.WithContext(ctx, conn, func() error { return x.descriptors.Send(conn.(*net.UnixConn)) }) // the peer reports a failure
}

// SegmentConfig is what a rank needs to attach its host's segment.
type SegmentConfig struct {
	Rank     int
	Topology *topo.Topology
	First    socket.Target // the first rank of the host, on the route that it gave Listen
	Timeout  time.Duration // for one fetch
	Failed   func() bool   // reports whether the new communicator has failed
}

// maxFetches is how many fetches may fail, other than by timing out, before the rank does without shared memory.
const maxFetches = 3

// Attach returns this rank's mapping of its host's segment, or nil if the rank is alone there.
func (x *SegmentExchange) Attach(ctx context.Context, config SegmentConfig) (*shm.Segment, error) {
	ranks := len(config.Topology.HostOf(config.Rank))
	index := config.Topology.Index(config.Rank)
	sockets := len(config.Topology.Hosts) > 1
	switch {
	case ranks == 1:
		return nil, nil
	case index == 0:
		x.timeout = config.Timeout
		return x.create(ranks, sockets)
	}
	// A fetch times out if either rank is paused, so only the monitor can say that the first rank has failed.
	for failures := 0; ; {
		attempt, cancel := context.WithTimeout(ctx, config.Timeout)
		segment, err := fetchSegment(attempt, config.First, ranks, index, sockets)
		if attempt.Err() == nil {
			failures++
		}
		cancel()
		if err == nil || failures == maxFetches || ctx.Err() != nil || config.Failed() {
			return segment, err
		}
	}
}

func (x *SegmentExchange) create(ranks int, sockets bool) (_ *shm.Segment, err error) {
	defer close(x.created)
	x.descriptors, err = shm.Create(ranks, sockets)
	if err != nil {
		return nil, err
	}
	return x.descriptors.Map(ranks, 0)
}

func fetchSegment(ctx context.Context, from socket.Target, ranks, index int, sockets bool) (*shm.Segment, error) {
	conn, err := socket.DialUnix(ctx, segmentSocket(from.Route.Token), from)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	var fetched shm.Descriptors
	err = socket.WithContext(ctx, conn, func() (err error) {
		fetched, err = shm.Receive(conn, ranks, sockets)
		return err
	})
	defer fetched.Close()
	if err != nil {
		return nil, err
	}
	return fetched.Map(ranks, index)
}

// HungUp reports whether Attach failed because the host's first rank has died or has no segment. Either is reported elsewhere.
func HungUp(err error) bool {
	ends := []error{syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE, io.EOF}
	return slices.ContainsFunc(ends, func(end error) bool { return errors.Is(err, end) })
}

// Close closes the socket and the descriptors. Mappings stay valid.
func (x *SegmentExchange) Close() {
	if x.port != nil {
		x.port.Close()
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	x.descriptors.Close()
	x.descriptors = nil
}
