package verbstest

import (
	"net/netip"
	"slices"
	"syscall"
	"time"
)

// network is what a port is plugged into. Ports on different networks cannot reach each other.
type network int

const (
	infiniBand     network = iota // one subnet
	routedEthernet                // a router lies between any two ports
	frontEnd                      // one Ethernet subnet
	elasticFabric
)

const (
	gidTableLength = 8
	roceV1         = "IB/RoCE v1" // sysfs gives this type to InfiniBand's GIDs too
	roceV2         = "RoCE v2"

	resolutionTime = time.Second // how long the kernel waits for a neighbour's address
)

type gid struct {
	address netip.Addr
	kind    string
}

// assignAddresses derives a port's LID and GIDs from a serial number that is unique in the fabric.
func (a *Adapter) assignAddresses(serial int) {
	linkLocal := netip.AddrFrom16([16]byte{0xfe, 0x80, 8: 0x02, 11: 0xff, 12: 0xfe, 14: byte(serial >> 8), 15: byte(serial)})
	a.gids = []gid{{linkLocal, roceV1}}
	switch a.linkLayer() {
	case linkInfiniBand:
		a.lid = uint16(serial)
	case linkEthernet:
		mapped := netip.AddrFrom16(a.ip.As16())
		a.gids = append(a.gids, gid{linkLocal, roceV2}, gid{mapped, roceV1}, gid{mapped, roceV2})
	}
}

func (a *Adapter) linkLayer() uint8 {
	switch a.network {
	case infiniBand:
		return linkInfiniBand
	case elasticFabric:
		return linkUnspecified
	}
	return linkEthernet
}

func (a *Adapter) pkeys() int {
	if a.network == infiniBand {
		return 8
	}
	return 1
}

func (a *Adapter) activeMTU() uint32 {
	if a.network == frontEnd {
		return mtu1024 // the largest that fits in a frame of 1500 bytes
	}
	return mtu4096
}

func (a *Adapter) hasGID(address [16]byte) bool {
	return slices.ContainsFunc(a.gids, func(g gid) bool { return g.address.As16() == address })
}

// accepts reports whether the kernel takes a path as well formed for this port.
func (a *Adapter) accepts(path *cAHAttr) bool {
	ethernet := a.linkLayer() == linkEthernet
	switch {
	case path.port != 1 || path.serviceLevel > 15:
		return false
	case path.global == 0:
		return !ethernet && !a.grhRequired
	case int(path.sgidIndex) >= len(a.gids):
		return false
	}
	return !ethernet || a.gids[path.sgidIndex].address.Is4In6() == netip.AddrFrom16(path.dgid).Is4In6()
}

// destinationOf returns the adapter that a path from this one names, or nil if there is none.
func (a *Adapter) destinationOf(path *cAHAttr) *Adapter {
	for _, b := range a.fabric.adapters {
		if b.network == a.network && (b.lid == 0 || b.lid == path.dlid) && (path.global == 0 || b.hasGID(path.dgid)) {
			return b
		}
	}
	return nil
}

// obstacleTo says why no packet gets from this adapter to another at present. It is empty if packets do.
func (a *Adapter) obstacleTo(b *Adapter) string {
	switch {
	case b == nil:
		return "no port has the destination's address"
	case a == b:
		return ""
	case a.down || b.down || b.device.dead:
		return "a port is down"
	case a.blackHole || b.blackHole:
		return "a port is behind a black hole"
	case a.fabric.isolated && a.rail != b.rail:
		return "the ports are on different rails"
	}
	return ""
}

// resolve does the kernel's search for the next hop of a path. If that fails, it releases the mutex while it blocks.
func (a *Adapter) resolve(path *cAHAttr) syscall.Errno {
	b := a.destinationOf(path)
	obstacle := ""
	switch {
	case a == b:
	case a.failingResolutions > 0:
		a.failingResolutions--
		obstacle = "the neighbour did not answer"
	case a.network == routedEthernet && netip.AddrFrom16(path.dgid).IsLinkLocalUnicast():
		obstacle = "a link-local address lies beyond a router"
	case a.linkLayer() == linkEthernet:
		obstacle = a.obstacleTo(b)
	}
	if obstacle == "" {
		return 0
	}
	a.fabric.note("a move to RTR on %v failed: %s", a, obstacle)
	a.fabric.unlocked(func() {
		select {
		case <-time.After(resolutionTime):
		case <-a.fabric.stopped:
		}
	})
	return syscall.ETIMEDOUT
}

// pathObstacle says why the network drops the packets of a connected queue pair. It is empty if they arrive.
func (q *queuePair) pathObstacle() string {
	a, b, path := q.adapter, q.remote, &q.attr.path
	if obstacle := a.obstacleTo(b); obstacle != "" || a == b {
		return obstacle
	}
	switch {
	case q.attr.mtu > min(a.activeMTU(), b.activeMTU()):
		return "the path MTU exceeds a port's"
	case b.grhRequired && path.global == 0:
		return "the destination requires a GRH"
	case a.network == infiniBand && a.fabric.partition >= 0 && int(q.attr.pkeyIndex) != a.fabric.partition:
		return "the partition carries no traffic"
	case a.network == routedEthernet && a.gids[path.sgidIndex].kind != roceV2:
		return "RoCE v1 does not cross a router"
	case a.network == routedEthernet && path.hopLimit <= 1:
		return "the hop limit does not reach beyond the router"
	}
	return ""
}

// responder returns the queue pair that would answer this one's next request, or the reason why none would.
func (q *queuePair) responder() (peer *queuePair, obstacle string) {
	if obstacle = q.pathObstacle(); obstacle != "" {
		return nil, obstacle
	}
	peer = q.remote.device.queuePairs[q.attr.destination]
	switch {
	case peer == nil:
		return nil, "the destination has no such queue pair"
	case peer.state != stateRTR && peer.state != stateRTS:
		return nil, "the peer is not ready to receive, or has failed"
	case peer.remote != q.adapter || peer.attr.destination != q.number:
		return nil, "the peer is connected to another queue pair"
	case peer.attr.pkeyIndex != q.attr.pkeyIndex:
		return nil, "the partition keys differ"
	case peer.attr.recvPSN != q.attr.sendPSN:
		q.fabric.violate("%v sends PSN %d, but its peer expects %d", q, q.attr.sendPSN, peer.attr.recvPSN)
		return nil, "the PSNs differ"
	case peer.attr.mtu != q.attr.mtu:
		q.fabric.violate("%v and its peer have different path MTUs", q)
		return nil, "the path MTUs differ"
	case q.adapter.gids[q.attr.path.sgidIndex].kind != peer.adapter.gids[peer.attr.path.sgidIndex].kind:
		return nil, "the RoCE versions differ"
	}
	if obstacle = peer.pathObstacle(); obstacle != "" {
		return nil, "on the way back, " + obstacle
	}
	return peer, ""
}
