package onesided

import (
	"cmp"
	"context"
	"errors"
	"net"
	"time"

	"github.com/tutti-ccl/tutti/internal/rma"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/transport/link"
	"github.com/tutti-ccl/tutti/internal/transport/network"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// remoteConn is the connection to an agent on another host. It is a link like a communicator's,
// between the ranks 0 and 1, so it recovers and fails over in the same way.
type remoteConn struct {
	link.Conn
	links         *network.Links // has just this one
	ownDoorbell   *shm.Doorbell
	lifeline      *lifeline
	stopAccepting func() // closes the route on which the peer dials the link's connections
}

const (
	replaySize = 64 << 10  // for copies of the frames that the peer has not acknowledged
	streamSize = 512 << 10 // of a link's RDMA ring in each direction, and again of its slots
)

// connectRemote makes the connection to a peer on another host. The end that asked for the link dials, since it is
// known to get through.
func (s *linkSetup) connectRemote(ctx context.Context, p *peer) (peerConn, error) {
	a := s.agent
	rank := s.rank()
	doorbell, err := shm.NewDoorbell(true)
	if err != nil {
		return nil, s.exchangeStatus(err)
	}
	// The token is the same at both ends, and no other link of either agent has it:
	// the leader's incarnation is random, and the leader has chosen the link's number.
	linkRoute := wire.Route{Purpose: wire.Link, Token: min(a.info.Incarnation, p.info.Incarnation) + p.number}
	ready := make(chan transport.Conn, 1)
	c := &remoteConn{
		ownDoorbell:   doorbell,
		lifeline:      newLifeline(p, linkRoute),
		stopAccepting: func() { a.port.Unhandle(linkRoute) },
	}
	c.links = network.NewLinks(a.values, network.Rank{RingSize: streamSize, MaxInFlight: streamSize}, link.Config{
		Rank:       rank,
		Limit:      func() time.Duration { return 2 * a.info.Silence }, // so that the heartbeats end a silent link first
		ReplaySize: replaySize,
		Log:        a.values.Log.With("agent", p.address),
		Allowed:    func(int) kind.Set { return a.info.commonTransports(&p.info) },
		Ready:      func(_ int, conn transport.Conn) { ready <- conn },
		Wake:       func(int) { p.wake() },
		Halted:     func() bool { return false },
		Dial: func(ctx context.Context, _ int) (net.Conn, error) {
			conn, err := socket.Dial(ctx, p.info.dialAt, socket.Target{Secret: a.secret, Route: linkRoute, Retry: a.values.Retry()})
			if err == nil {
				c.lifeline.restore()
			}
			if errors.Is(err, wire.ErrUnauthenticated) {
				c.lifeline.probe()
			}
			return conn, err
		},
	})
	a.port.Handle(linkRoute, a.secret, func(conn net.Conn, _ wire.Hello) {
		c.lifeline.restore()
		c.links.Accept(1-rank, conn)
	})
	err = s.exchangeStatus(nil) // both ends accept connections from here on
	if err == nil {
		if rank == 0 {
			stop := context.AfterFunc(ctx, c.links.Close)
			err = c.links.Build([]int{1})[1]
			stop()
		}
		err = s.exchangeStatus(err)
	}
	if err == nil {
		select {
		case conn := <-ready:
			c.Conn = conn.(link.Conn)
			s.lifeline = c.lifeline
			return c, nil
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	c.Close()
	return nil, err
}

func (c *remoteConn) doorbell() transport.Doorbell { return c.ownDoorbell }
func (c *remoteConn) info() link.Info              { return c.Info() }
func (c *remoteConn) poll()                        {}
func (c *remoteConn) Err() error                   { return cmp.Or(c.lifeline.err(), c.Conn.Err()) }
func (c *remoteConn) rma() rma.Domain              { return rma.RDMA{Link: c.Conn} }

func (c *remoteConn) tick(urgent bool) {
	if urgent || c.lifeline.broken.Load() {
		c.lifeline.probe()
	}
}

func (c *remoteConn) Close() {
	c.stopAccepting()
	c.links.Close()
	c.lifeline.close()
	c.ownDoorbell.Close()
}
