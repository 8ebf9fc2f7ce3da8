package p2p

import (
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// Config describes a rank to its endpoint. The functions are called on the progress thread, and must not block.
type Config struct {
	Rank, Size int
	Host       []int // the ranks that share memory with this one

	// MaxFast is the size up to which a link in shared memory takes and gives a message whole, in one call.
	MaxFast int

	// Connect starts links, each of which ends in a call of Attach or Unreachable.
	Connect func(peers []int)
	// Mismatch reports a message whose signature is not the one that its receive expects. The endpoint has halted.
	Mismatch func(peer int, ours, theirs operation.Record)
	// BadFrame reports a frame that the protocol does not allow. The endpoint has halted.
	BadFrame func(peer int, detail string)
	// SweepWithin asks for a call of Sweep within some time, even if the rank makes no further call.
	SweepWithin func(time.Duration)
	// Poll fills in which descriptors are ready, without waiting.
	Poll func([]unix.PollFd)
}

// Endpoint is one rank's end of all its links. Call Init before any other method.
type Endpoint struct {
	config Config
	halted bool

	peers     []*peer // by rank; nil until the peer is first named
	active    []*peer // those with something to send or to wait for
	linked    []*peer // those that have a link
	sockets   []*peer // those whose link is a socket
	departed  []int   // the other ranks that have closed, in that order
	senders   []int   // what PossibleSenders returns; nil until it is needed, and again after a departure
	toConnect []int   // the next batch of links

	wildcards wildcards
	pool      unexpectedPool
	fds       []unix.PollFd // room for the result of Sockets
}

// Init readies a zero Endpoint.
func (e *Endpoint) Init(config Config) {
	e.config = config
	e.peers = make([]*peer, config.Size)
}

func (e *Endpoint) peer(rank int) *peer {
	if e.peers[rank] == nil {
		window := windowFor(e.config.Size)
		e.peers[rank] = &peer{rank: rank, window: window, credit: window}
	}
	return e.peers[rank]
}

// Link asks for the links to some ranks, in one batch, unless they have been asked for.
func (e *Endpoint) Link(ranks []int) {
	for _, rank := range ranks {
		e.needLink(e.peer(rank))
	}
	e.connect()
}

// needLink adds a peer to the next batch of links, unless it has been in one.
func (e *Endpoint) needLink(p *peer) {
	if !p.asked {
		p.asked = true
		e.toConnect = append(e.toConnect, p.rank)
	}
}

func (e *Endpoint) connect() {
	if len(e.toConnect) > 0 {
		e.config.Connect(e.toConnect)
		e.toConnect = nil
	}
}

// Attach takes over the link to a peer.
func (e *Endpoint) Attach(rank int, conn transport.Conn) {
	p := e.peer(rank)
	p.conn = conn
	p.zeroCopy, _ = conn.(transport.ZeroCopier)
	p.asked = true
	p.broken = nil
	p.maxEager = [streams]int{conn.MaxPayload(), conn.MaxPayload()}
	if copier, ok := conn.(transport.SingleCopier); ok {
		p.maxEager[tagged] = copier.MaxBuffered() // a larger message would hold up those behind it until it is wanted
	}
	p.maxEager[tagged] = min(p.maxEager[tagged], MaxUnpiped)
	_, isSocket := conn.(transport.Socket)
	p.local = !isSocket
	e.linked = append(e.linked, p)
	if isSocket {
		e.sockets = append(e.sockets, p)
	}
}

// Unreachable notes that no link to a peer could be made.
func (e *Endpoint) Unreachable(rank int, err error) {
	if p := e.peer(rank); p.conn == nil {
		p.broken = err
	}
}

// Depart notes that a peer has closed, after all that it sent had arrived.
func (e *Endpoint) Depart(rank int) {
	p := e.peer(rank)
	if !p.departed && rank != e.config.Rank {
		e.departed = append(e.departed, rank)
		e.senders = nil
	}
	p.departed = true
}

// HasDeparted reports whether Depart has been called for a rank.
func (e *Endpoint) HasDeparted(rank int) bool { return e.peers[rank] != nil && e.peers[rank].departed }

// PossibleSenders returns the other ranks that have not closed, in order. The caller may append to the list, but not change it.
func (e *Endpoint) PossibleSenders() []int {
	if e.senders != nil {
		return e.senders
	}
	for rank, p := range e.peers {
		if rank != e.config.Rank && (p == nil || !p.departed) {
			e.senders = append(e.senders, rank)
		}
	}
	e.senders = slices.Clip(e.senders)
	return e.senders
}

// start makes a message pending with a peer.
func (e *Endpoint) start(p *peer, m *Message) {
	m.pending = true
	m.moved = 0
	p.pending++
	e.needLink(p)
	e.activate(p)
}

// activate has the next Transmit visit a peer.
func (e *Endpoint) activate(p *peer) {
	if !p.active {
		p.active = true
		e.active = append(e.active, p)
	}
}

// Busy reports whether Transmit or Receive may have anything to do.
func (e *Endpoint) Busy() bool { return len(e.active) > 0 || e.wildcards.posted.count > 0 }

// AwaitedBroken returns a peer with which a message is pending but whose link is broken, and why. The error is nil if there is none.
func (e *Endpoint) AwaitedBroken() (rank int, err error) {
	for _, p := range e.active {
		if p.pending > 0 && p.broken != nil {
			return p.rank, p.broken
		}
	}
	return 0, nil
}

// AwaitedDeparted returns a peer with which a message is pending but which has closed.
func (e *Endpoint) AwaitedDeparted() (rank int, found bool) {
	for _, p := range e.active {
		if p.pending > 0 && p.departed {
			return p.rank, true
		}
	}
	return 0, false
}

// Halt stops all work for good. It is safe in the middle of a pass, because it ends no message.
func (e *Endpoint) Halt() { e.halted = true }

// Abandon halts the endpoint and gives back the buffers of all pending messages, whose owners are not told.
func (e *Endpoint) Abandon() {
	e.Halt()
	for _, p := range e.active {
		if revoker, ok := p.conn.(transport.Revoker); ok {
			revoker.Revoke()
		}
	}
	e.wildcards.posted = index{}
}

// Close closes every link and lets go of the endpoint's memory.
func (e *Endpoint) Close() {
	for _, p := range e.peers {
		if p != nil && p.conn != nil {
			p.conn.Close()
		}
	}
	*e = Endpoint{halted: true}
}
