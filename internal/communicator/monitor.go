package communicator

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/liveness"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// prepareMonitor is the first step of a creation, and releasePort undoes it. parent is nil for a rank that has none.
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
	c.endpoint = liveness.Listen(c.listener.Port, c.token, c.rank, c.secret)
}

// startMonitor begins to watch the neighbours, once the rank has the peer table. parent is nil for a rank that has none.
func (c *Communicator) startMonitor(parent *Communicator) {
	c.settings = settleSilence(c.settings, c.peers)
	var above *monitor.Monitor
	if parent != nil {
		above = parent.monitor
	}
	c.monitor = monitor.New(monitor.Config{
		Rank: c.rank, Peers: c.peers, Founders: len(c.previous), RanksPerCore: c.peers.RanksPerCore(), History: &c.history,
		Limits: limitsOf(c.settings), Log: c.settings.Log.With("communicator", c.name()), Endpoint: c.endpoint, Dial: c.dial,
	}, above)
	close(c.monitorReady)
}

// stopMonitor tells the peers that this rank leaves. It reports whether the endpoint stays, to tell evicted ranks of their fate.
func (c *Communicator) stopMonitor() (leftTombstone bool) {
	return c.monitor != nil && c.monitor.Close()
}

// releasePort gives up the communicator's use of the port, unless a tombstone takes that over.
func (c *Communicator) releasePort(leftTombstone bool) {
	defer c.tombstones.release()
	switch {
	case leftTombstone:
		c.tombstones.add(tombstone{c.listener.Port, c.endpoint})
	case c.endpoint != nil:
		c.endpoint.Close()
		c.listener.Close()
	case c.listener != nil:
		c.listener.Close()
	}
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
