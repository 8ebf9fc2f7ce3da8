package communicator

import (
	"context"
	"net"
	"net/netip"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// All communicators of a process share one port. A connection names a route in its
// handshake, which says for which rank of which communicator it is, and for what purpose.

// route returns the route on which this rank takes connections for a purpose.
func (c *Communicator) route(purpose wire.Purpose) wire.Route {
	return wire.Route{Token: c.token, Purpose: purpose, Rank: int32(c.rank)}
}

// openRoutes begins to take connections. It comes before the rendezvous, since a peer may dial as soon as it has the peer table.
func (c *Communicator) openRoutes() {
	c.childRendezvous.Dial = c.dialChildRendezvous
	c.listener.Handle(c.route(wire.ChildRendezvous), c.secret, c.childRendezvous.Serve)
	c.listener.Handle(c.route(wire.Report), c.secret, c.answerSurvey)
	c.openMonitorRoutes()
	c.openLinkRoute()
}

// whenReady returns a handler that holds a connection until ready is closed, and then accepts it if it is from another member.
func (c *Communicator) whenReady(ready <-chan struct{}, accept func(peer int, conn net.Conn)) socket.Handler {
	return func(conn net.Conn, hello wire.Hello) {
		select {
		case <-ready:
			peer := int(hello.From)
			if peer >= 0 && peer < len(c.peers) && peer != c.rank && c.peers[peer].Incarnation == hello.Incarnation {
				accept(peer, conn)
				return
			}
		case <-c.lifetime.Done():
		}
		_ = conn.Close()
	}
}

// target returns what a dialer needs for its handshake with a rank.
func (c *Communicator) target(rank int, purpose wire.Purpose) socket.Target {
	peer := &c.peers[rank]
	route := wire.Route{Token: peer.Token, Purpose: purpose, Rank: int32(rank)}
	return socket.Target{Secret: c.secret, Route: route, From: c.rank, Incarnation: peer.Incarnation, Retry: c.settings.Retry()}
}

// dial reaches a rank at one address, or at any of the rank's addresses if at is zero.
func (c *Communicator) dial(ctx context.Context, rank int, purpose wire.Purpose, epoch uint64, at netip.AddrPort) (net.Conn, error) {
	addresses := []netip.AddrPort{at}
	if !at.IsValid() {
		addresses = c.addressesOf(rank)
	}
	target := c.target(rank, purpose)
	target.Route.Epoch = epoch
	return socket.Dial(ctx, addresses, target)
}

// addressesOf returns a rank's addresses, the most promising first.
func (c *Communicator) addressesOf(rank int) []netip.AddrPort {
	return c.locality.Order(c.peers[rank].Addresses, c.peers[rank].Network == c.peers[c.rank].Network)
}
