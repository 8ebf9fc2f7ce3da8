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

// distant is the route to an agent on another host: a link like a communicator's, between the ranks 0 and 1.
type distant struct {
	link.Conn
	set      *network.Links
	ownBell  *shm.Doorbell
	lifeline *lifeline
	shut     func() // closes the door through which the peer dials
}

const (
	replaySize = 64 << 10
	ringSize   = 1 << 20
)

// joinDistant makes the route. The end that asked for the link dials, since it is known to get through.
func (m *meeting) joinDistant(ctx context.Context, p *peer) (route, error) {
	a, site := m.agent, m.faults()
	bell, err := shm.NewDoorbell(true)
	if err != nil {
		return nil, m.agree(err)
	}
	// The token is the same at both ends, and no other link of either agent has it: the leader's incarnation is random, and the number is its own.
	door := wire.Route{Purpose: wire.Link, Token: min(a.card.Incarnation, p.card.Incarnation) + p.number}
	ready, stall := make(chan transport.Conn, 1), a.values.Suspicion()/3
	d := &distant{ownBell: bell, lifeline: newLifeline(p, door), shut: func() { a.port.Unhandle(door) }}
	d.set = network.NewLinks(a.values, ringSize, link.Config{
		Rank: site.Rank, Limit: func() time.Duration { return 2 * a.card.Silence }, Stall: stall, ReplaySize: replaySize, Log: a.values.Log.With("agent", p.address),
		Allowed: func(int) kind.Set { return a.card.between(&p.card) },
		Ready:   func(_ int, conn transport.Conn) { ready <- conn },
		Wake:    func(int) { p.wake() },
		Halted:  func() bool { return false },
		Dial: func(ctx context.Context, _ int) (net.Conn, error) {
			conn, err := socket.Dial(ctx, p.card.at, socket.Target{Secret: a.secret, Route: door, Retry: a.values.Retry()})
			if err == nil {
				d.lifeline.mend()
			}
			if errors.Is(err, wire.ErrUnauthenticated) {
				d.lifeline.probe()
			}
			return conn, err
		},
	})
	a.port.Handle(door, a.secret, func(conn net.Conn, _ wire.Hello) {
		d.lifeline.mend()
		d.set.Accept(1-site.Rank, conn)
	})
	if err = m.agree(nil); err == nil {
		if site.Rank == 0 {
			stop := context.AfterFunc(ctx, d.set.Close)
			err = d.set.Build([]int{1})[1]
			stop()
		}
		err = m.agree(err)
	}
	if err == nil {
		select {
		case conn := <-ready:
			d.Conn, m.lifeline = conn.(link.Conn), d.lifeline
			return d, nil
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	d.Close()
	return nil, err
}

func (d *distant) bell() transport.Doorbell { return d.ownBell }
func (d *distant) describe() link.Info      { return d.Info() }
func (d *distant) inspect()                 {}
func (d *distant) Err() error               { return cmp.Or(d.lifeline.verdict(), d.Conn.Err()) }
func (d *distant) rma() rma.Domain          { return rma.RDMA{Link: d.Conn} }

func (d *distant) tick(urgent bool) {
	if urgent || d.lifeline.broken.Load() {
		d.lifeline.probe()
	}
}

func (d *distant) Close() {
	d.shut()
	d.set.Close()
	d.lifeline.close()
	d.ownBell.Close()
}

var errNoTransport = errors.New("the two agents have no transport in common")
