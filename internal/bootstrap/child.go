package bootstrap

import (
	"context"
	"math"
	"net"
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// ChildRendezvous holds the rendezvous of each child of a communicator for which this rank
// is a hub. It opens one for whoever comes, so no rank has to poll.
type ChildRendezvous struct {
	// Dial reaches the nursery of another rank. It is set before the first call of Serve.
	Dial func(ctx context.Context, rank int, epoch uint64) (net.Conn, error)

	mu       sync.Mutex
	meetings []meeting // oldest first
	closed   bool
}

type meeting struct {
	epoch uint64
	*Server
}

// Serve is the nursery's port.Handler. A rank goes to the oldest rendezvous of an epoch that
// it has not been to or missed, so ranks that retry meet however often each has failed alone.
func (n *ChildRendezvous) Serve(conn net.Conn, hello wire.Hello) {
	epoch := hello.To.Epoch
	receive(conn, func(r *registration) *Server {
		n.mu.Lock()
		defer n.mu.Unlock()
		if n.closed {
			return nil
		}
		for _, m := range n.meetings {
			if m.epoch == epoch && m.seats(r) && m.enter(r) {
				return m.Server
			}
		}
		s := n.open(epoch)
		if len(r.Above) > 0 {
			s.startRelay(r, func(ctx context.Context) (net.Conn, error) { return n.Dial(ctx, r.Above[0], epoch) })
		}
		s.enter(r)
		return s
	})
}

func (n *ChildRendezvous) open(epoch uint64) (s *Server) {
	s = NewServer(math.MaxInt64, func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.meetings = slices.DeleteFunc(n.meetings, func(m meeting) bool { return m.Server == s })
	})
	n.meetings = append(n.meetings, meeting{epoch, s})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.isHub = true
	return s
}

// Gathered returns how many ranks have come to the rendezvous that are still open here, directly or through hubs below.
func (n *ChildRendezvous) Gathered() (ranks int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, m := range n.meetings {
		if m.mu.Lock(); m.verdict == nil {
			ranks += len(m.cards)
		}
		m.mu.Unlock()
	}
	return ranks
}

// Close ends every rendezvous, once it has given the answer that it has.
func (n *ChildRendezvous) Close() {
	n.mu.Lock()
	meetings := n.meetings
	n.meetings, n.closed = nil, true
	n.mu.Unlock()
	for _, m := range meetings {
		m.Close()
		<-m.Done()
	}
}
