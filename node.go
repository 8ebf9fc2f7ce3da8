package tutti

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/link"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// node wires together the parts of one rank. It is the engine's World.
type node struct {
	values   *settings.Values
	rank     int
	secret   wire.Secret
	token    uint64
	listener *listener
	loopback bool // all ranks are on this machine
	lineage  *lineage
	nursery  bootstrap.ChildRendezvous
	vantage  socket.Locality
	roster   topo.PeerTable
	ledger   operation.History

	life     context.Context // ends when the node closes
	end      context.CancelFunc
	building sync.WaitGroup

	monitor  *monitor.Monitor
	watching chan struct{} // closed once monitor is set

	topology *topo.Topology
	planner  *algo.Planner
	segment  *shm.Segment  // nil if the rank is alone on its host
	ownBell  *shm.Doorbell // nil otherwise
	lends    bool          // the host's ranks read each other's buffers
	gate     inject.Gate
	links    *link.Set
	gpu      *gpu.Member // nil if the rank has no GPU
	engine   *engine.Engine
	running  chan struct{} // closed once engine is set

	unenrol       func()
	agreeingSince atomic.Int64 // a journal.Moment, or 0
	regrouping    atomic.Pointer[regrouping]
	tracing       sync.Once
}

const (
	// A rank's links share these: one for replay, and over RDMA the other for each direction.
	replayBudget = 512 << 10
	ringBudget   = 1 << 20
)

// startWatching begins the heartbeats. Parent is nil for a rank that has none.
func (n *node) startWatching(founders int, parent *Comm) {
	n.values = settleSilence(n.values, n.roster)
	var above *monitor.Monitor
	if parent != nil {
		above = parent.node.monitor
	}
	n.monitor = monitor.New(monitor.Config{
		Rank: n.rank, Peers: n.roster, Founders: founders, RanksPerCore: n.roster.RanksPerCore(), History: &n.ledger,
		Limits: limitsOf(n.values), Log: n.values.Log.With("communicator", n.name()), Dial: n.dial,
	}, above)
	close(n.watching)
}

func (n *node) startEngine() (err error) {
	config := engine.Config{
		World: n, Rank: n.rank, Size: len(n.roster), History: &n.ledger,
		Host: n.topology.HostOf(n.rank), Patience: n.patience(),
		CloseLimit: n.values.Suspicion(), DeliveryLimit: min(n.values.Silence, settings.RepairableSilence),
	}
	n.gate = inject.Gate{Site: n.faults(), Wake: func() { n.engine.Wake(n.rank) }, Break: func() {
		notice := &failure.Notice{Cause: failure.Unreachable, Rank: n.rank, Detail: "an injected fault broke its shared memory"}
		n.monitor.Broadcast(notice)
	}}
	if len(config.Host) > 1 {
		config.Passed = shm.MaxCopied(len(config.Host))
		config.Staging, config.Doorbell = n.gate.Board(n.segment.Staging(), n.topology.Index(n.rank)), n.segment.Doorbell()
	} else {
		if n.ownBell, err = shm.NewDoorbell(config.Size > 1); err != nil {
			return err
		}
		config.Doorbell = n.ownBell
	}
	n.engine = engine.New(config)
	remote, stall := max(config.Size-len(config.Host), 1), n.values.Suspicion()/3
	ring := ringBudget / remote
	if len(config.Host) > 1 {
		ring /= 4 // the board has most of this rank's staging memory, and its host's ranks share the adapters
	}
	n.links = link.NewSet(link.Config{
		Rank: n.rank, ReplaySize: replayBudget / remote,
		RDMA:       verbs.Endpoint{Choice: n.values.Rails, RingSize: ring, ProbeLimit: stall, Faults: n.faults()},
		Allowed:    func(peer int) (tcp, rdma bool) { return n.roster.Between(n.rank, peer) },
		Limit:      n.linkLimit,
		Suspicious: n.linkIsSuspicious,
		Stall:      stall, Faults: n.faults(), Log: n.values.Log,
		Ready: n.engine.Attach, Wake: n.engine.Wake, Halted: func() bool { return n.engine.Failure() != nil },
		Dial: func(ctx context.Context, peer int) (net.Conn, error) {
			return n.dial(ctx, peer, wire.Link, 0, netip.AddrPort{})
		},
	})
	if n.values.Faults != nil {
		n.values.Faults.WarnOn(n.values.Log)
	}
	if len(n.topology.Hosts) > 1 {
		context.AfterFunc(n.life, socket.AfterShortage(func(err error) {
			n.values.Log.Warn("tutti: this rank cannot take connections", "rank", n.rank, "error", err)
		}))
	}
	close(n.running)
	n.monitor.Subscribe(n.engine)
	n.enrol()
	n.values.Log.Info("tutti: communicator ready", "communicator", n.name(), "rank", n.rank, "size", config.Size, "address", n.roster[n.rank].Addresses[0],
		"hosts", len(n.topology.Hosts), "ranks_on_host", len(config.Host), "ranks_per_core", n.topology.RanksPerCore)
	return nil
}

func (n *node) faults() inject.Site {
	return inject.Site{Set: n.values.Faults, Rank: n.rank, Log: n.values.Log}
}

func (n *node) patience() engine.Patience {
	p := engine.Patience{Spins: 200, Least: 200 * time.Microsecond, Most: 4 * time.Millisecond}
	if len(n.topology.Hosts) > 1 {
		p.Spins = 50 // each may be a system call
	}
	for rank := range n.roster {
		p.Goroutine = p.Goroutine || rank != n.rank && n.roster[rank].Incarnation == wire.Self
	}
	if n.roster.Oversubscribed(n.rank) {
		p.Spins, p.Most = 0, 2*time.Millisecond // the peer may well need this very core
		if n.roster[n.rank].Quota > 0 {
			p.Most = p.Least // or the time that yielding uses up
		}
		if core, sharers, among := n.roster.PreferredCPU(n.rank); among > 0 && !p.Goroutine {
			p.Home = &engine.Home{Core: core, Sharers: sharers, Among: among}
		}
	}
	return p
}

func (n *node) route(purpose wire.Purpose) wire.Route {
	return wire.Route{Token: n.token, Purpose: purpose, Rank: int32(n.rank)}
}

func (n *node) openRoutes() {
	n.nursery.Dial = n.dialNursery
	n.listener.Handle(n.route(wire.ChildRendezvous), n.secret, n.nursery.Serve)
	n.listener.Handle(n.route(wire.Report), n.secret, n.answerSurvey)
	n.listener.Handle(n.route(wire.Monitor), n.secret, n.once(n.watching, func(peer int, conn net.Conn) { n.monitor.Accept(peer, conn) }))
	n.listener.Handle(n.route(wire.Lifeline), n.secret, func(conn net.Conn, hello wire.Hello) {
		n.once(n.watching, func(peer int, conn net.Conn) { n.monitor.AcceptLifeline(peer, hello.To.Epoch, conn) })(conn, hello)
	})
	n.listener.Handle(n.route(wire.Link), n.secret, n.once(n.running, func(peer int, conn net.Conn) { n.links.Accept(peer, conn) }))
}

// once returns a handler that holds a connection until this rank is ready for it, and lets only members through.
func (n *node) once(ready <-chan struct{}, accept func(peer int, conn net.Conn)) socket.Handler {
	return func(conn net.Conn, hello wire.Hello) {
		select {
		case <-ready:
			if peer := int(hello.From); peer >= 0 && peer < len(n.roster) && peer != n.rank && n.roster[peer].Incarnation == hello.Incarnation {
				accept(peer, conn)
				return
			}
		case <-n.life.Done():
		}
		_ = conn.Close()
	}
}

func (n *node) target(rank int, purpose wire.Purpose) socket.Target {
	card := &n.roster[rank]
	route := wire.Route{Token: card.Token, Purpose: purpose, Rank: int32(rank)}
	return socket.Target{Secret: n.secret, Route: route, From: n.rank, Incarnation: card.Incarnation, Retry: n.values.Retry()}
}

// dial reaches a rank at one address, or at any of its own if that is zero.
func (n *node) dial(ctx context.Context, rank int, purpose wire.Purpose, epoch uint64, at netip.AddrPort) (net.Conn, error) {
	addresses := []netip.AddrPort{at}
	if !at.IsValid() {
		addresses = n.addressesOf(rank)
	}
	target := n.target(rank, purpose)
	target.Route.Epoch = epoch
	return socket.Dial(ctx, addresses, target)
}

func (n *node) addressesOf(rank int) []netip.AddrPort {
	return n.vantage.Order(n.roster[rank].Addresses, n.roster[rank].Network == n.roster[n.rank].Network)
}

func addressOf(a net.Addr) netip.Addr { return a.(*net.TCPAddr).AddrPort().Addr().Unmap() }

func (n *node) Plan(shape *operation.Shape) *plan.Plan {
	p := n.planner.Plan(shape)
	n.values.Log.Debug("tutti: planned", "rank", n.rank, "operation", shape.Kind, "type", shape.Type,
		"count", shape.Count, "algorithm", p.Algorithm, "rounds", p.Rounds)
	return p
}

func (n *node) Connect(peers []int) {
	var remote []int
	for _, peer := range peers {
		if conn := n.localConn(peer); conn != nil {
			n.engine.Attach(peer, conn)
		} else {
			remote = append(remote, peer)
		}
	}
	if remote != nil {
		n.building.Go(func() {
			for peer, err := range n.links.Build(remote) {
				n.engine.Unreachable(peer, fmt.Errorf("rank %d %w", n.rank, err))
			}
		})
	}
}

func (n *node) localConn(peer int) transport.Conn {
	switch {
	case peer == n.rank:
		return shm.Loopback()
	case n.topology.HostOf(peer)[0] == n.topology.HostOf(n.rank)[0]:
		conn := n.segment.Conn(n.topology.Index(peer))
		if n.lends {
			conn.EnableSingleCopy()
		}
		return n.gate.Conn(conn, peer)
	}
	return nil
}

func (n *node) Share(notice *failure.Notice)   { n.monitor.Broadcast(notice) }
func (n *node) CheckMismatch() *failure.Notice { return n.monitor.CheckMismatch() }
func (n *node) Stragglers(seq uint64) []int {
	return n.monitor.Stragglers(seq, monitor.StragglerQueryLimit)
}

func (n *node) viewpoint() viewpoint {
	return viewpoint{rank: n.rank, hostOf: func(rank int) string {
		if rank < 0 || rank >= len(n.roster) {
			return ""
		}
		return n.roster[rank].Name
	}}
}

// close releases whatever start got as far as making. Peers are told last but
// before the port shuts, so that they never take a departure for a death.
// It reports whether a failure was still holding a CUDA stream.
func (n *node) close() (heldStreams bool) {
	if n.engine != nil {
		n.engine.Close()
		n.unenrol()
	}
	var epitaph []byte
	if n.monitor != nil {
		n.monitor.Close()
		epitaph = n.monitor.EvictionNotice()
	}
	n.end()
	if n.links != nil {
		n.links.Close()
	}
	n.building.Wait()
	if n.listener != nil {
		n.listener.Unhandle(n.route(wire.Link))
		n.listener.Unhandle(n.route(wire.Lifeline))
		n.listener.Unhandle(n.route(wire.Report))
		n.listener.Unhandle(n.route(wire.ChildRendezvous))
		n.nursery.Close()
		n.lineage.bury(grave{n.listener.Port, n.route(wire.Monitor)}, n.secret, epitaph)
	}
	n.lineage.leave()
	switch {
	case n.gpu != nil:
		heldStreams = n.gpu.Close() // and the segment, once the GPU has let go of it
	case n.segment != nil:
		n.segment.Close()
	}
	if n.ownBell != nil {
		n.ownBell.Close()
	}
	return heldStreams
}
