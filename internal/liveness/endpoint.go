package liveness

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Handler is the user of an Endpoint. Its methods are called from several goroutines,
// and may be called shortly after the Endpoint has been closed. They must not wait for the network.
type Handler interface {
	// Compose appends the message that is to go to a rank now to a buffer. It also returns a number for Written.
	Compose(rank int, buffer []byte) (message []byte, version uint64)
	// Written says that a message has left this process.
	Written(rank int, version uint64)
	// Receive takes in a rank's message.
	Receive(rank int, message []byte)
	// Changed says that a rank's Status has changed. While a watched rank is late, it is called at every heartbeat.
	Changed(rank int)
}

// Config describes a communicator to its Endpoint.
type Config struct {
	Peers    topo.PeerTable
	Limits   Limits
	Interval time.Duration // between heartbeats; a pair of processes uses the shortest of its communicators
	Handler  Handler
	// Dial makes one attempt to reach a rank's Endpoint: at one address, or at any of its own if that is zero.
	Dial func(ctx context.Context, rank int, purpose wire.Purpose, epoch uint64, at netip.AddrPort) (net.Conn, error)
}

// Endpoint is one rank's use of this process's contact with other processes. It is safe for concurrent use.
type Endpoint struct {
	port   *socket.Port
	token  uint64
	rank   int
	secret wire.Secret

	ready     chan struct{} // is closed by Start, or by Close if that comes first
	config    Config
	channels  map[int]*channel // by rank; nil before Start and after Close
	tombstone bool
}

// endpoints holds this process's open Endpoints, by token.
var endpoints = make(map[uint64]*Endpoint)

// Listen opens a rank's routes on a port. It comes before the rendezvous, since other ranks
// dial as soon as they have the peer table. Their connections wait until [Endpoint.Start].
func Listen(port *socket.Port, token uint64, rank int, secret wire.Secret) *Endpoint {
	e := &Endpoint{port: port, token: token, rank: rank, secret: secret, ready: make(chan struct{})}
	mu.Lock()
	endpoints[token] = e
	mu.Unlock()
	port.Handle(e.route(wire.Monitor), secret, e.accept)
	port.Handle(e.route(wire.Lifeline), secret, e.accept)
	return e
}

func (e *Endpoint) route(purpose wire.Purpose) wire.Route {
	return wire.Route{Token: e.token, Purpose: purpose, Rank: int32(e.rank)}
}

// Start lets the other ranks reach this one. It is called at most once, and not after Close.
func (e *Endpoint) Start(config Config) {
	mu.Lock()
	defer mu.Unlock()
	e.config = config
	e.channels = make(map[int]*channel)
	close(e.ready)
}

// accept takes a connection that has proved this communicator's secret. From then on it serves all the pair's communicators.
func (e *Endpoint) accept(conn net.Conn, hello wire.Hello) {
	<-e.ready
	mu.Lock()
	defer unlockAndNotify()
	rank := int(hello.From)
	if !e.admits(rank) || e.config.Peers[rank].Incarnation != hello.Incarnation {
		_ = conn.Close()
		return
	}
	p := e.channel(rank).peer
	switch {
	case hello.To.Purpose == wire.Monitor:
		p.addConnection(conn, false)
	case hello.To.Epoch == acceptorOwns:
		p.adoptOwnLifeline(conn)
	default:
		go p.witness(conn)
	}
}

// admits reports whether the Endpoint is running, and another rank of its communicator has that number.
func (e *Endpoint) admits(rank int) bool {
	return e.channels != nil && rank >= 0 && rank < len(e.config.Peers) && rank != e.rank
}

// Dialing says when to dial a rank that is being watched.
type Dialing uint8

// The ways of dialing. Whichever is chosen, a connection that has broken or is late is replaced at once.
const (
	// DialLater gives the other rank an interval in which to dial first.
	DialLater Dialing = iota
	// DialNow dials unless the two processes are connected.
	DialNow
	// DialToVerify dials even then, to find an address that does not work, unless an earlier communicator has joined the two.
	DialToVerify
)

// Watch keeps this rank in contact with another, until [Endpoint.Retire]. It may be called again, to dial sooner.
func (e *Endpoint) Watch(rank int, dialing Dialing) {
	e.with(rank, func(c *channel) { c.watch(dialing) })
}

// Retire stops dialing a rank and making lifelines to it. Messages still pass while the connection lasts.
func (e *Endpoint) Retire(rank int) {
	e.with(rank, func(c *channel) { c.watched, c.retired = false, true })
}

// Send has the Handler compose a message for a rank soon. If the channel is not open, that happens when it opens.
func (e *Endpoint) Send(rank int) { e.with(rank, (*channel).send) }

// Revoke withdraws this process's lifeline from a rank, for this communicator alone.
// The rank will not take the lifeline's end for a death. A new one is made when the rank is heard again.
func (e *Endpoint) Revoke(rank int) { e.with(rank, (*channel).revoke) }

// SetSuspected says whether this communicator suspects a rank. It reports whether that has
// changed the suspicion of the rank's process as a whole, so that a pause gets one warning and not one for each communicator.
func (e *Endpoint) SetSuspected(rank int, suspected bool) (changed bool) {
	e.with(rank, func(c *channel) { changed = c.setSuspected(suspected) })
	return changed
}

// Status returns what is known of the contact with a rank.
func (e *Endpoint) Status(rank int) (s Status) {
	e.with(rank, func(c *channel) { s = c.status() })
	return s
}

// with runs a function on a rank's channel, under the lock. It does nothing once the Endpoint is closed.
func (e *Endpoint) with(rank int, use func(*channel)) {
	mu.Lock()
	defer mu.Unlock()
	if e.admits(rank) && !e.tombstone {
		use(e.channel(rank))
	}
}

// Close ends all channels, and revokes their lifelines. A process's connections close with its last channel. It may be called again.
func (e *Endpoint) Close() {
	e.port.Unhandle(e.route(wire.Monitor))
	e.port.Unhandle(e.route(wire.Lifeline))
	mu.Lock()
	defer mu.Unlock()
	if endpoints[e.token] != e {
		return
	}
	delete(endpoints, e.token)
	if e.channels == nil {
		close(e.ready)
	}
	e.closeChannels()
	e.channels = nil
}

// LeaveTombstone ends all channels as Close does, but goes on answering each rank that comes with one last message, until Close.
func (e *Endpoint) LeaveTombstone(message []byte) {
	mu.Lock()
	defer mu.Unlock()
	e.closeChannels()
	e.tombstone = true
	e.config.Handler = tombstone(message)
}

func (e *Endpoint) closeChannels() {
	for _, c := range e.channels {
		c.close()
	}
	clear(e.channels)
}

// tombstone is the Handler of a closed communicator, which has one thing to say and listens to nothing.
type tombstone []byte

func (t tombstone) Compose(_ int, buffer []byte) ([]byte, uint64) { return append(buffer, t...), 0 }
func (tombstone) Written(int, uint64)                             {}
func (tombstone) Receive(int, []byte)                             {}
func (tombstone) Changed(int)                                     {}
