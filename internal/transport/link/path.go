package link

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
)

// path is how a link's bytes travel: over a socket, or over rails beside it.
type path struct {
	socket net.Conn
	stream *verbs.Stream // nil for the socket itself
	lacks  error         // why it does without some rail
}

// lay makes the best path that a socket leads to. Both ends call it.
func (s *Set) lay(socket net.Conn, peer int, dialed bool) (p path, err error) {
	p.socket = socket
	tcp, rdma := s.Allowed(peer)
	if !rdma {
		return p, nil
	}
	endpoint := s.RDMA
	endpoint.Excluded = tcp && s.shunsRDMA(peer)
	if dialed {
		p.stream, err = endpoint.Dial(socket, peer)
	} else {
		p.stream, err = endpoint.Accept(socket, peer)
	}
	if err == nil {
		p.lacks = p.stream.Lacks
	}
	if errors.As(err, new(*verbs.Unusable)) && tcp {
		p.lacks, err = err, nil
	}
	return p, err
}

func (s *Set) shunsRDMA(peer int) bool {
	s.mu.Lock()
	l := s.links[peer]
	s.mu.Unlock()
	if l == nil {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.setbacks >= maxSetbacks
}

// discard releases what a link has not taken over.
func (p *path) discard() {
	if p.stream != nil {
		p.stream.Close()
	}
}

// route describes a path.
type route struct {
	transport string
	rails     []string // local ports, or the peer's address
}

func (p *path) route() route {
	if p.stream != nil {
		return route{inject.RDMA, p.stream.Rails()}
	}
	return route{inject.TCP, []string{p.socket.RemoteAddr().(*net.TCPAddr).IP.String()}}
}

func (r route) equal(other route) bool {
	return r.transport == other.transport && slices.Equal(slices.Sorted(slices.Values(r.rails)), slices.Sorted(slices.Values(other.rails)))
}

// width is the number of RDMA rails.
func (r route) width() int {
	if r.transport == inject.RDMA {
		return len(r.rails)
	}
	return 0
}

func (r route) String() string { return fmt.Sprint(r.transport, r.rails) }
