package bootstrap

import (
	"context"
	"math"
	"net"
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// ChildRendezvous runs a rank's tree nodes: one Server for each child of its communicator that is being made.
// It opens a node for whoever comes first, even before this rank has made the call, so no rank has to poll.
type ChildRendezvous struct {
	// Dial reaches the ChildRendezvous of another rank. It is set before the first call of Serve.
	Dial func(ctx context.Context, rank int, epoch uint64) (net.Conn, error)

	mu     sync.Mutex // guards the rest, and is taken before a Server's lock
	nodes  []treeNode // oldest first
	closed bool
}

type treeNode struct {
	epoch uint64
	*Server
}

// Serve is the socket.Handler for a rank or a relay that registers here.
func (c *ChildRendezvous) Serve(conn net.Conn, hello wire.Hello) {
	defer conn.Close()
	r, ok := readRegistration(conn)
	if !ok {
		return
	}
	if s := c.enter(hello.To.Epoch, r); s != nil {
		s.serve(conn, r)
	}
}

// enter takes a registration to the oldest node of its epoch that its rank has neither been to nor missed, or else to a
// new one. So ranks that retry meet, however often each has failed alone. It returns nil once c has closed.
func (c *ChildRendezvous) enter(epoch uint64, r *registration) *Server {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil
	}
	for _, node := range c.nodes {
		if node.epoch == epoch && node.isFor(r) && node.enter(r) {
			return node.Server
		}
	}
	s := c.open(epoch)
	if len(r.Ancestors) > 0 {
		dial := func(ctx context.Context) (net.Conn, error) { return c.Dial(ctx, r.Ancestors[0], epoch) }
		s.relay = newRelay(r, dial, s.deliver)
		s.serving.Go(func() { s.relay.run(s.decided) })
	}
	s.enter(r)
	return s
}

// open adds a node, which removes itself when it is over. The caller holds mu.
func (c *ChildRendezvous) open(epoch uint64) (s *Server) {
	s = newServer(math.MaxInt64, true, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.nodes = slices.DeleteFunc(c.nodes, func(node treeNode) bool { return node.Server == s })
	})
	c.nodes = append(c.nodes, treeNode{epoch, s})
	return s
}

// isFor reports whether a registration belongs at this node, and notes that its rank has been here. A node that has failed
// is not for a rank on a later attempt: that rank has failed too, without reaching it, and so counts as told.
func (n treeNode) isFor(r *registration) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.visited[r.Rank] {
		return false
	}
	n.visited[r.Rank] = true
	if n.final != nil && n.attempt < r.Attempt {
		n.registered++
		n.closeIfAllTold()
		return false
	}
	return true
}

// Gathered returns how many ranks have come to the nodes that have not yet decided, directly or through relays.
func (c *ChildRendezvous) Gathered() (ranks int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, node := range c.nodes {
		node.mu.Lock()
		if node.final == nil {
			ranks += len(node.peers)
		}
		node.mu.Unlock()
	}
	return ranks
}

// Close ends every node, once it has given the answer that it has.
func (c *ChildRendezvous) Close() {
	c.mu.Lock()
	nodes := c.nodes
	c.nodes = nil
	c.closed = true
	c.mu.Unlock()
	for _, node := range nodes {
		node.Close()
		<-node.Done()
	}
}
