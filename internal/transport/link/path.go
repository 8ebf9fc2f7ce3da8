package link

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
)

// path is a connection that a link has not yet taken over: a socket, and perhaps a faster stream beside it.
type path struct {
	socket    net.Conn
	transport kind.Kind
	stream    transport.Stream // nil if the frames take the socket
	degraded  error            // why the path does without some transport or rail
}

var errCarriedNothing = errors.New("the last ones carried nothing")

// connect makes the best path that a socket leads to. Both ends call it, and so try the same providers in the same order.
// Each provider gets three quarters of the time that ctx has left.
func (s *Set) connect(ctx context.Context, socket net.Conn, terms transport.Terms) (path, error) {
	p := path{socket: socket, transport: kind.TCP}
	peer := terms.Peer
	terms.Wake = func() { s.Wake(peer) }
	untried := s.Allowed(peer)
	for _, provider := range s.providersFor(peer) {
		untried = untried.Without(provider.Kind())
		if untried.Has(kind.TCP) && s.excludesStreams(peer) {
			terms.Veto = errCarriedNothing
		}
		deadline, _ := ctx.Deadline()
		share, cancel := context.WithTimeout(ctx, time.Until(deadline)*3/4)
		stream, err := provider.Negotiate(share, socket, terms)
		cancel()
		if err == nil {
			return path{socket, provider.Kind(), stream, errors.Join(p.degraded, stream.Degraded())}, nil
		}
		if untried == 0 || !errors.As(err, new(*transport.UnusableError)) {
			return p, err
		}
		p.degraded = errors.Join(p.degraded, err)
	}
	return p, nil
}

// providersFor returns the providers that the link to a peer may use, the preferred one first.
func (s *Set) providersFor(peer int) []transport.Provider {
	var providers []transport.Provider
	for _, provider := range s.Providers {
		if s.Allowed(peer).Has(provider.Kind()) {
			providers = append(providers, provider)
		}
	}
	return providers
}

// excludesStreams reports whether the link to a peer has failed so often that it should keep to plain TCP for a while.
func (s *Set) excludesStreams(peer int) bool {
	l := s.find(peer)
	if l == nil {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.failures >= maxFailures
}

// discard releases the path's stream, unless a link has taken it over.
func (p *path) discard() {
	if p.stream != nil {
		p.stream.Close()
	}
}

// route describes a path, for statistics and the log, and to tell a failover from a recovery on the same path.
type route struct {
	transport   kind.Kind
	rails       []string // a stream's local ports, or for TCP the peer's address
	grade, best int      // as Stream.Grade returns them; the grade of TCP is 0
}

func (p *path) route() route {
	if p.stream != nil {
		grade, best := p.stream.Grade()
		return route{p.transport, p.stream.Rails(), grade, best}
	}
	return route{transport: p.transport, rails: []string{p.socket.RemoteAddr().(*net.TCPAddr).IP.String()}}
}

func (r route) equal(other route) bool {
	sorted := func(rails []string) []string { return slices.Sorted(slices.Values(rails)) }
	return r.transport == other.transport && slices.Equal(sorted(r.rails), sorted(other.rails))
}

// width is the number of a stream's rails, and 0 for TCP.
func (r route) width() int {
	if r.transport == kind.TCP {
		return 0
	}
	return len(r.rails)
}

func (r route) String() string { return fmt.Sprintf("%v%v", r.transport, r.rails) }
