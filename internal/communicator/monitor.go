package communicator

import (
	"io"
	"net"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/liveness"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// prepareMonitor is the first step of a creation, and closeMonitorRoutes undoes it. parent is nil for a rank that has none.
func (c *Communicator) prepareMonitor(parent *Communicator) {
	c.monitorReady = make(chan struct{})
	c.tombstones = new(tombstones)
	if parent != nil {
		c.tombstones = parent.tombstones
	}
	c.tombstones.retain()
}

// openMonitorRoutes takes the connections of neighbours, which wait until the monitor has started.
func (c *Communicator) openMonitorRoutes() {
	accept := func(peer int, conn net.Conn) { c.monitor.Accept(peer, conn) }
	c.listener.Handle(c.route(wire.Monitor), c.secret, c.whenReady(c.monitorReady, accept))
	c.listener.Handle(c.route(wire.Lifeline), c.secret, func(conn net.Conn, hello wire.Hello) {
		accept := func(peer int, conn net.Conn) { c.monitor.AcceptLifeline(peer, hello.To.Epoch, conn) }
		c.whenReady(c.monitorReady, accept)(conn, hello)
	})
}

// startMonitor begins the heartbeats, once the rank has the peer table. parent is nil for a rank that has none.
func (c *Communicator) startMonitor(parent *Communicator) {
	c.settings = settleSilence(c.settings, c.peers)
	var above *monitor.Monitor
	if parent != nil {
		above = parent.monitor
	}
	c.monitor = monitor.New(monitor.Config{
		Rank: c.rank, Peers: c.peers, Founders: len(c.previous), RanksPerCore: c.peers.RanksPerCore(), History: &c.history,
		Limits: limitsOf(c.settings), Log: c.settings.Log.With("communicator", c.name()), Dial: c.dial,
	}, above)
	close(c.monitorReady)
}

// stopMonitor tells the peers that this rank leaves. It returns the notice for the ranks that it evicted, or nil if there are none.
func (c *Communicator) stopMonitor() (evictionNotice []byte) {
	if c.monitor == nil {
		return nil
	}
	c.monitor.Close()
	return c.monitor.EvictionNotice()
}

// closeMonitorRoutes gives up the communicator's use of the port, unless a tombstone takes that over.
func (c *Communicator) closeMonitorRoutes(evictionNotice []byte) {
	if c.listener != nil {
		c.listener.Unhandle(c.route(wire.Lifeline))
		c.tombstones.add(tombstone{c.listener.Port, c.route(wire.Monitor)}, c.secret, evictionNotice)
	}
	c.tombstones.release()
}

// settleSilence returns a rank's settings within its job. A rank that has no silence limit of its own takes the longest
// that another has set. If none has, it takes the default of a repairable job as soon as any rank does.
func settleSilence(own *settings.Values, peers topo.PeerTable) *settings.Values {
	settled := *own
	for rank := range peers {
		peer := &peers[rank]
		if peer.Repairable {
			settled.AssumeRepairable()
		}
		if peer.SilenceIsSet && !own.SilenceIsSet && (!settled.SilenceIsSet || peer.Silence > settled.Silence) {
			settled.Silence, settled.SilenceIsSet = peer.Silence, true
		}
	}
	return &settled
}

func limitsOf(values *settings.Values) liveness.Limits {
	return liveness.Limits{Suspicion: values.Suspicion(), Silence: values.Silence, Repairable: values.RepairableLimit()}
}

// linkLimit is how long a link may try to connect. It outlasts the silence limit, so that a stopped peer is reported as
// what it is. But while all heartbeats get through, there is no pause or outage to wait for, and the shorter default will do.
func (c *Communicator) linkLimit() time.Duration {
	if short := c.settings.RepairableLimit() + c.settings.Suspicion(); c.monitor.CalmFor() > short {
		return short
	}
	return c.monitor.SilenceLimit() + c.settings.Suspicion()
}

// linkIsSuspicious reports whether a stuck link is worth a warning. Under a short silence limit no rank is ever
// suspected, so a calm says nothing, and the failure comes as soon as a warning would.
func (c *Communicator) linkIsSuspicious(lasted time.Duration) bool {
	suspicion := c.settings.Suspicion()
	return c.settings.Silence > suspicion && min(lasted, c.monitor.CalmFor()) > 2*suspicion
}

// maxTombstones bounds how many closed communicators still answer.
const maxTombstones = 64

// tombstones is shared by a rank's communicator with its ancestors and descendants.
// While any of them is open, a closed one still tells the ranks that it evicted so.
type tombstones struct {
	mu   sync.Mutex
	open int         // communicators that share the list
	list []tombstone // oldest first
}

// tombstone is the route on which a closed communicator was monitored, and its use of the port.
type tombstone struct {
	port  *socket.Port
	route wire.Route
}

func (t tombstone) close() {
	t.port.Unhandle(t.route)
	t.port.Close()
}

func (ts *tombstones) retain() {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.open++
}

// add takes over a tombstone, and answers there with the eviction notice if there is one.
func (ts *tombstones) add(t tombstone, secret wire.Secret, evictionNotice []byte) {
	if evictionNotice == nil {
		t.close()
		return
	}
	t.port.Handle(t.route, secret, func(conn net.Conn, _ wire.Hello) {
		defer conn.Close()
		_ = conn.SetDeadline(time.Now().Add(time.Second))
		_, _ = conn.Write(evictionNotice)
		_ = conn.(interface{ CloseWrite() error }).CloseWrite()
		_, _ = io.Copy(io.Discard, conn) // closing with unread data could discard the answer
	})
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.list = append(ts.list, t)
	if len(ts.list) > maxTombstones {
		ts.list[0].close()
		ts.list = ts.list[1:]
	}
}

// release closes all tombstones once the last communicator that shares them has closed.
func (ts *tombstones) release() {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.open--
	if ts.open > 0 {
		return
	}
	for _, t := range ts.list {
		t.close()
	}
	ts.list = nil
}
