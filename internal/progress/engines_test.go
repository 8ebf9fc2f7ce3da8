package progress_test

import (
	"context"
	"fmt"
	"slices"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// This file runs real engines, with real plans, under the simulator. Only their links and staging buffers are fakes.

const (
	maxPayload = 256 // so that messages of a few hundred bytes go by rendezvous, in several frames
	maxCopied  = 128 // a socket releases a larger frame only once it is acknowledged
	linkFrames = 2   // so that links are often full
)

type frame struct {
	header  wire.Header
	payload []byte
}

// link is one end of a connection in shared memory.
type link struct {
	*simulator
	other    *link
	ringPeer func()
	inbox    []frame
	sent     uint64
}

func (*link) MaxPayload() int { return maxPayload }
func (*link) Drain() bool     { return true }
func (*link) Err() error      { return nil }
func (*link) Close()          {}
func (l *link) Flush() uint64 { return l.sent }

func (l *link) Send(header *wire.Header, payload []byte) bool {
	l.step()
	if len(l.other.inbox) == linkFrames {
		return false
	}
	l.other.inbox = append(l.other.inbox, frame{*header, slices.Clone(payload)})
	l.sent++
	l.ringPeer()
	return true
}

func (l *link) Peek() (*wire.Header, int) {
	l.step()
	if len(l.inbox) == 0 {
		return nil, 0
	}
	return &l.inbox[0].header, len(l.inbox[0].payload)
}

func (l *link) Read(dst []byte) (int, bool) {
	copy(dst, l.inbox[0].payload)
	l.inbox = l.inbox[1:]
	l.ringPeer()
	return len(dst), true
}

// socket is one end of a connection that rings no doorbell. As over TCP, Flush sends acknowledgements and Peek takes them in.
type socket struct {
	*simulator
	other    *socket
	fd       int
	inbox    []frame
	sizes    []int  // of every frame sent
	read     uint64 // frames
	ackCame  uint64 // what the peer has acknowledged
	ackTaken uint64 // what Peek has seen of that
	released uint64
}

func (*socket) MaxPayload() int          { return maxPayload }
func (*socket) Drain() bool              { return true }
func (*socket) Err() error               { return nil }
func (*socket) Close()                   {}
func (c *socket) Interest() (int, int16) { return c.fd, 0 }
func (c *socket) readable() bool         { return len(c.inbox) > 0 || c.ackCame > c.ackTaken }

func (c *socket) Send(header *wire.Header, payload []byte) bool {
	c.step()
	c.other.inbox = append(c.other.inbox, frame{*header, slices.Clone(payload)})
	c.sizes = append(c.sizes, len(payload))
	return true
}

func (c *socket) Flush() uint64 {
	c.step()
	c.other.ackCame = c.read
	for c.released < uint64(len(c.sizes)) && (c.released < c.ackTaken || c.sizes[c.released] <= maxCopied) {
		c.released++
	}
	return c.released
}

func (c *socket) Peek() (*wire.Header, int) {
	c.step()
	c.ackTaken = c.ackCame
	if len(c.inbox) == 0 {
		return nil, 0
	}
	return &c.inbox[0].header, len(c.inbox[0].payload)
}

func (c *socket) Read(dst []byte) (int, bool) {
	copy(dst, c.inbox[0].payload)
	c.inbox = c.inbox[1:]
	c.read++
	return len(dst), true
}

// region is one rank's part of a staging buffer.
type region struct {
	doorbell *doorbell
	finished uint64
	slots    [transport.Slots][1024]byte
	flags    [transport.Slots][transport.Phases]struct {
		after     uint64 // one more than the round
		signature wire.Signature
		inline    [transport.InlineSize]byte
	}
}

type staging struct {
	*simulator
	self    int
	regions []*region
}

func (*staging) Passed(uint64) {}

func (b *staging) Claim(round uint64) (reader int, free bool) {
	b.step()
	reader = slices.IndexFunc(b.regions, func(r *region) bool { return r.finished+transport.Slots <= round })
	return reader, reader < 0
}

func (b *staging) Slot(rank int, round uint64) unsafe.Pointer {
	return unsafe.Pointer(&b.regions[rank].slots[round%transport.Slots])
}

func (b *staging) Inline(rank int, round uint64, phase int) unsafe.Pointer {
	return unsafe.Pointer(&b.regions[rank].flags[round%transport.Slots][phase].inline)
}

func (b *staging) Publish(round uint64, phase int, signature *wire.Signature) {
	b.step()
	flag := &b.regions[b.self].flags[round%transport.Slots][phase]
	flag.after, flag.signature = round+1, *signature
	b.ringAll()
}

func (b *staging) Published(rank int, round uint64, phase int) *wire.Signature {
	b.step()
	if flag := &b.regions[rank].flags[round%transport.Slots][phase]; flag.after == round+1 {
		return &flag.signature
	}
	return nil
}

func (b *staging) Finish(round uint64) {
	b.regions[b.self].finished = round + 1
	b.ringAll()
}

func (b *staging) ringAll() {
	for _, r := range b.regions {
		r.doorbell.ringFrom(b.self)
	}
}

// cluster is the ranks of one communicator.
type cluster struct {
	*simulator
	topology *topo.Topology
	engines  []*engine.Engine
	regions  []*region
	linked   map[[2]int]bool
}

func newCluster(s *simulator, hosts string) *cluster {
	c := &cluster{simulator: s, topology: topo.New([]byte(hosts), 1), linked: make(map[[2]int]bool)}
	for range hosts {
		c.regions = append(c.regions, &region{doorbell: &doorbell{simulator: s}})
	}
	for rank := range hosts {
		shared := &staging{simulator: s, self: c.topology.Index(rank)}
		for _, neighbour := range c.topology.HostOf(rank) {
			shared.regions = append(shared.regions, c.regions[neighbour])
		}
		c.engines = append(c.engines, engine.New(engine.Config{
			Rank: rank, Size: len(hosts), History: new(operation.History),
			Planner: algo.NewPlanner(c.topology, rank, algo.Tuning{}),
			Connect: func(peers []int) {
				for _, peer := range peers {
					c.connect(min(rank, peer), max(rank, peer))
				}
			},
			Host: c.topology.HostOf(rank), Staging: shared, Doorbell: c.regions[rank].doorbell, MaxFastMessage: maxPayload,
			System: s, WaitPolicy: s.policy(), CloseLimit: 3 * time.Second, DeliveryLimit: 10 * time.Second,
		}))
	}
	return c
}

// connect gives two ranks their link soon, unless it has been asked for.
func (c *cluster) connect(a, b int) {
	if c.linked[[2]int{a, b}] {
		return
	}
	c.linked[[2]int{a, b}] = true
	var atA, atB transport.Conn
	if slices.Contains(c.topology.HostOf(a), b) {
		x := &link{simulator: c.simulator, ringPeer: func() { c.regions[b].doorbell.ringFrom(c.topology.Index(a)) }}
		y := &link{simulator: c.simulator, ringPeer: func() { c.regions[a].doorbell.ringFrom(c.topology.Index(b)) }}
		x.other, y.other = y, x
		atA, atB = x, y
	} else {
		x, y := &socket{simulator: c.simulator}, &socket{simulator: c.simulator}
		x.other, y.other = y, x
		x.fd, y.fd = c.newSocket(x.readable), c.newSocket(y.readable)
		atA, atB = x, y
	}
	c.Go(func() { c.engines[a].Attach(b, atA) })
	c.Go(func() { c.engines[b].Attach(a, atB) })
}

// share is one rank's part in an operation.
type share struct {
	op        operation.Op
	dst, want []byte
	submitted bool
	returned  bool
	request   *engine.Request // nil if a fast path has finished it
}

func (p *share) ended() bool {
	return p.returned && (p.request == nil || operation.Ended(p.request.Done()))
}

func view(data []byte) memory.View {
	return memory.View{Data: unsafe.Pointer(unsafe.SliceData(data)), Length: len(data), Type: elem.Uint8}
}

// randomOperation returns each rank's share, or nil for a rank that takes no part.
func (c *cluster) randomOperation() []*share {
	ranks := len(c.engines)
	filled := func(size, value int) []byte { return slices.Repeat([]byte{byte(value)}, size) }
	shares := make([]*share, ranks)
	if pick(c.simulator, true, false) {
		size := pick(c.simulator, 8, 8, 200)
		for rank := range shares {
			p := &share{dst: make([]byte, size), want: filled(size, ranks*(ranks+1)/2)}
			p.op = operation.Op{
				Kind: operation.AllReduce, Dst: view(p.dst), Src: view(filled(size, rank+1)), Reduction: operation.Reduction(reduce.Sum),
			}
			shares[rank] = p
		}
		return shares
	}
	pair, sent := c.random.Perm(ranks), filled(pick(c.simulator, 8, 200, 700), c.random.IntN(255)+1)
	from, to := pair[0], pair[1]
	shares[from] = &share{op: operation.Op{Kind: operation.Send, Src: view(sent), Rank: to}}
	shares[to] = &share{dst: make([]byte, len(sent)), want: sent}
	shares[to].op = operation.Op{Kind: operation.Recv, Dst: view(shares[to].dst), Rank: from}
	return shares
}

// submit starts a share. A long wait stands in for a blocking call, which may block on a channel that the simulator cannot see.
func (c *cluster) submit(rank int, p *share) {
	checked := make([]operation.Checked, 1)
	if err := p.op.Check(rank, len(c.engines), &checked[0]); err != nil {
		c.failf("%v", err)
	}
	p.submitted = true
	wait := pick(c.simulator, 0, 30*time.Microsecond, time.Hour)
	p.request, _ = c.engines[rank].Submit(context.Background(), checked, engine.Options{Wait: wait})
	p.returned = true
}

// runEngines has a few ranks run collectives and messages, in the background or not, and then close.
func runEngines(s *simulator) {
	c := newCluster(s, pick(s, "aa", "aaa", "ab", "aab"))
	operations := make([][]*share, 6)
	for i := range operations {
		operations[i] = c.randomOperation()
	}
	s.stuck = func() string {
		for i, shares := range operations {
			allSubmitted := !slices.ContainsFunc(shares, func(p *share) bool { return p != nil && !p.submitted })
			rank := slices.IndexFunc(shares, func(p *share) bool { return p != nil && !p.ended() })
			if allSubmitted && rank >= 0 {
				return fmt.Sprintf("all ranks have submitted operation %d, and rank %d's %v has not ended", i, rank, shares[rank].op.Kind)
			}
		}
		return ""
	}

	var ranks, closers []func()
	for rank, e := range c.engines {
		var own []*share
		for _, shares := range operations {
			if shares[rank] != nil {
				own = append(own, shares[rank])
			}
		}
		ranks = append(ranks, func() { c.runRank(rank, own) })
		closers = append(closers, e.Close)
	}
	s.all(ranks...)
	s.sleep(4 * sweepInterval)
	if len(s.timers) > 0 {
		s.failf("an idle engine has a timer")
	}
	s.all(closers...)
}

func (c *cluster) runRank(rank int, shares []*share) {
	for _, p := range shares {
		c.dawdle()
		c.submit(rank, p)
		if pick(c.simulator, true, false) {
			c.await(p.ended)
		}
	}
	for _, p := range shares {
		c.await(p.ended)
		if !slices.Equal(p.dst, p.want) {
			c.failf("rank %d's %v gave %v, want %v", rank, p.op.Kind, p.dst, p.want)
		}
	}
}
