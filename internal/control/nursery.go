package control

import (
	"maps"
	"math"
	"net"
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// Nursery holds the rendezvous of each child of a communicator in which this rank
// is to be the first. It opens one for whoever comes, so no rank has to poll.
type Nursery struct {
	mu      sync.Mutex
	servers map[uint64]*Server // by epoch; nil once closed
}

// NewNursery returns an empty nursery.
func NewNursery() *Nursery { return &Nursery{servers: make(map[uint64]*Server)} }

// Serve is the nursery's port.Handler.
func (n *Nursery) Serve(conn net.Conn, hello wire.Hello) {
	if server := n.server(hello.To.Epoch); server != nil {
		server.Serve(conn, hello)
	} else {
		_ = conn.Close()
	}
}

func (n *Nursery) server(epoch uint64) *Server {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.servers != nil && n.servers[epoch] == nil {
		n.servers[epoch] = NewServer(math.MaxInt64, func() {
			n.mu.Lock()
			defer n.mu.Unlock()
			delete(n.servers, epoch)
		})
		n.servers[epoch].stays = true
	}
	return n.servers[epoch]
}

// Close ends every rendezvous, once it has given the answer that it has.
func (n *Nursery) Close() {
	n.mu.Lock()
	servers := slices.Collect(maps.Values(n.servers))
	n.servers = nil
	n.mu.Unlock()
	for _, server := range servers {
		server.Close()
		<-server.Done()
	}
}
