package communicator

import (
	"context"
	"fmt"
	"net"
	"net/netip"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/transport/link"
	"github.com/tutti-ccl/tutti/internal/transport/network"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A rank's links to other hosts divide these among them, so that its memory does not grow with the number of peers.
const (
	replayBudget = 512 << 10 // for copies of frames that are not yet acknowledged
	ringBudget   = 1 << 20   // for each direction of RDMA's rings
	maxInFlight  = 4 << 20   // for each direction of the slots through which RDMA copies large payloads
)

// detectTransports returns the transports between hosts that this process can use, and why it lacks any that are allowed.
// One that does not work now may work later, so it has to prove itself only if there is no TCP to fall back on.
func detectTransports(values *settings.Values) (kind.Set, []kind.Missing) {
	available, missing := network.Detect(values, !values.Transports.Has(kind.TCP))
	for _, m := range missing {
		values.Log.Info("tutti: no "+m.Kind.Title(), "reason", m.Reason)
	}
	return available, missing
}

// faults returns the place at which injected faults strike this rank.
func (c *Communicator) faults() inject.Site {
	return inject.Site{Set: c.settings.Faults, Rank: c.rank, Log: c.settings.Log}
}

// adoptSegment keeps the host's segment, which is nil if the rank is alone there or could not map it.
// An error is an injected fault, which the creation treats as a failure to map the segment.
func (c *Communicator) adoptSegment(segment *shm.Segment) error {
	c.segment = segment
	if segment == nil {
		return nil
	}
	return c.faults().RefuseShm()
}

// startSharedMemory returns the engine's staging buffer, which is nil if the rank is alone on its host, and its doorbell.
func (c *Communicator) startSharedMemory(singleCopy bool) (transport.Staging, transport.Doorbell, error) {
	c.singleCopy = singleCopy
	c.shmFaults = inject.Shm{Site: c.faults(), Wake: func() { c.engine.Wake(c.rank) }, Break: func() {
		notice := &failure.Notice{Cause: failure.Unreachable, Rank: c.rank, Detail: "an injected fault broke its shared memory"}
		c.monitor.Broadcast(notice)
	}}
	if len(c.topology.HostOf(c.rank)) > 1 {
		c.ownSlots = memory.Register(c.segment.OwnSlots())
		return c.shmFaults.Staging(c.segment.Staging(), c.topology.Index(c.rank)), c.segment.Doorbell(), nil
	}
	doorbell, err := shm.NewDoorbell(c.size > 1)
	if err != nil {
		return nil, nil, err
	}
	c.ownDoorbell = doorbell
	return nil, doorbell, nil
}

// stopSharedMemory unmaps the segment, unless the GPU is to do that once it has let go of it.
func (c *Communicator) stopSharedMemory() {
	if c.segment != nil && c.gpu == nil {
		c.segment.Close()
	}
	if c.ownDoorbell != nil {
		c.ownDoorbell.Close()
	}
}

// openLinkRoute takes the connections of links, which wait until the engine has started.
func (c *Communicator) openLinkRoute() {
	accept := func(peer int, conn net.Conn) { c.links.Accept(peer, conn) }
	c.listener.Handle(c.route(wire.Link), c.secret, c.whenReady(c.engineReady, accept))
}

// startLinks readies the set of links to other hosts, after the engine has started. A link connects when a plan first needs it.
func (c *Communicator) startLinks() {
	local := len(c.topology.HostOf(c.rank))
	remote := max(c.size-local, 1)
	rank := network.Rank{InPlace: true, RingSize: ringBudget / remote, MaxInFlight: maxInFlight}
	if c.settings.Device != nil {
		rank.GPU = c.settings.Device.(*gpu.Device).ForAdapters
	} else if c.peers[c.rank].Transports.Bypasses() != 0 {
		rank.Claim = c.peers.ClaimOf(c.rank)
	}
	c.links = network.NewLinks(c.settings, rank, link.Config{
		Rank:       c.rank,
		ReplaySize: replayBudget / remote,
		Log:        c.settings.Log,
		Allowed:    func(peer int) kind.Set { return c.peers.Between(c.rank, peer) },
		Limit:      c.linkLimit,
		Suspicious: c.linkIsSuspicious,
		Ready:      c.engine.Attach,
		Wake:       c.engine.Wake,
		Halted:     func() bool { return c.engine.Failure() != nil },
		Dial: func(ctx context.Context, peer int) (net.Conn, error) {
			return c.dial(ctx, peer, wire.Link, 0, netip.AddrPort{})
		},
	})
	if c.settings.Faults != nil {
		c.settings.Faults.WarnOn(c.settings.Log)
	}
	if len(c.topology.Hosts) > 1 {
		context.AfterFunc(c.lifetime, socket.AfterShortage(func(err error) {
			c.settings.Log.Warn("tutti: this rank cannot take connections", "rank", c.rank, "error", err)
		}))
	}
}

// stopLinks closes the links, and takes no more connections for them.
func (c *Communicator) stopLinks() {
	if c.links != nil {
		c.links.Close()
	}
	c.connecting.Wait()
	if c.listener != nil {
		c.listener.Unhandle(c.route(wire.Link))
	}
}

// Links describes the links that this rank has needed so far, by peer.
func (c *Communicator) Links() []link.Info { return c.links.Infos() }

// connect gives the engine a connection to each peer: at once for those on this host, and in the background for the rest.
func (c *Communicator) connect(peers []int) {
	var remote []int
	for _, peer := range peers {
		if conn := c.localConn(peer); conn != nil {
			c.engine.Attach(peer, conn)
		} else {
			remote = append(remote, peer)
		}
	}
	if remote != nil {
		c.connecting.Go(func() {
			for peer, err := range c.links.Build(remote) {
				c.engine.Unreachable(peer, fmt.Errorf("rank %d %w", c.rank, err))
			}
		})
	}
}

// localConn returns a connection to a peer in shared memory, or nil if the peer is on another host.
func (c *Communicator) localConn(peer int) transport.Conn {
	switch {
	case peer == c.rank:
		return shm.Loopback()
	case c.topology.HostOf(peer)[0] == c.topology.HostOf(c.rank)[0]:
		conn := c.segment.Conn(c.topology.Index(peer))
		if c.singleCopy {
			conn.EnableSingleCopy()
		}
		return c.shmFaults.Conn(conn, peer)
	}
	return nil
}
