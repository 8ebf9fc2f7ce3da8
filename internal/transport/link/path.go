package link

import (
	"errors"
	"fmt"
	"net"
	"slices"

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
func (s *Set) connect(socket net.Conn, peer int, dialed bool) (path, error) {
	p := path{socket: socket, transport: kind.TCP}
	untried := s.Allowed(peer)
	for _, provider := range s.providersFor(peer) {
		untried = untried.Without(provider.Kind())
		var veto error
		if untried.Has(kind.TCP) && s.excludesStreams(peer) {
			veto = errCarriedNothing
		}
		negotiate := provider.Accept
		if dialed {
			negotiate = provider.Dial
		}
		stream, err := negotiate(socket, peer, veto)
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
	s.mu.Lock()
	l := s.links[peer]
	s.mu.Unlock()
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
	transport kind.Kind
	rails     []string // a stream's local ports, or for TCP the peer's address
}

func (p *path) route() route {
	if p.stream != nil {
		return route{p.transport, p.stream.Rails()}
	}
	return route{p.transport, []string{p.socket.RemoteAddr().(*net.TCPAddr).IP.String()}}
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
