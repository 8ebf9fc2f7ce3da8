package onesided

import (
	"context"
	"errors"
	"fmt"
	"net"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/rma"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/link"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// nearby is the route to an agent on this host. Frames take a pair of rings. A Unix
// socket beside them carries the descriptors of shareable memory, and shows the peer's death.
type nearby struct {
	transport.Vectored
	segment *shm.Segment
	domain  *rma.Local // owns the socket
	err     error
}

// joinNearby makes the route. The leader listens, for this once, and makes the rings.
func (m *meeting) joinNearby(ctx context.Context, p *peer) (route, error) {
	local, err := m.pair(ctx, p.number)
	if err != nil {
		return nil, err
	}
	defer local.Close()
	n := new(nearby)
	err = socket.WithContext(ctx, local, func() error { return n.attach(local, p) })
	if err == nil {
		err = m.faults().RefuseShm()
	}
	if err = m.agree(err); err != nil {
		if n.segment != nil {
			n.Close()
		}
		return nil, err
	}
	gate := &inject.Shm{Site: m.faults(), Wake: p.wake, Break: func() { n.err = inject.ErrInjected }}
	n.Vectored = gate.Conn(n.Vectored.(*shm.Conn), 1-gate.Rank)
	return n, nil
}

func (m *meeting) pair(ctx context.Context, number uint64) (local *net.UnixConn, err error) {
	a := m.agent
	name := fmt.Sprintf("@tutti-agent-%x-%d", min(a.card.Incarnation, m.theirs.Incarnation), number)
	target := socket.Target{Secret: a.secret, Route: wire.Route{Purpose: wire.Segment, Token: number}}
	if !a.leads(&m.theirs) {
		if err = m.agree(nil); err != nil {
			return nil, err
		}
		local, err = socket.DialUnix(ctx, name, target)
		if err = m.agree(err); err != nil && local != nil {
			_ = local.Close()
		}
		return local, err
	}
	came := make(chan net.Conn)
	door, err := socket.OpenAt("unix", name)
	if err == nil {
		defer door.Close()
		door.Handle(target.Route, a.secret, func(conn net.Conn, _ wire.Hello) {
			select {
			case came <- conn:
			case <-ctx.Done():
				_ = conn.Close()
			}
		})
	}
	if err = m.agree(err); err == nil {
		err = m.agree(nil)
	}
	if err != nil {
		return nil, err
	}
	select {
	case conn := <-came:
		return conn.(*net.UnixConn), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (n *nearby) attach(local *net.UnixConn, p *peer) (err error) {
	leads, values := p.agent.leads(&p.card), p.agent.values
	var descriptors shm.Descriptors
	self := 0
	if !leads {
		self = 1
		descriptors, err = shm.Receive(local, 2, true)
	} else if descriptors, err = shm.CreatePair(); err == nil {
		err = descriptors.Send(local)
	}
	defer descriptors.Close()
	if err != nil {
		return err
	}
	if n.segment, err = descriptors.MapPair(self); err != nil {
		return err
	}
	n.Vectored = n.segment.Conn(1 - self)
	fd, err := sys.Detach(local)
	if err != nil {
		return err
	}
	n.domain = rma.NewLocal(fd, values.IPC, func(reason error) {
		values.Log.Warn("tutti: device memory will be staged through the host", "agent", p.address, "reason", reason)
	})
	return nil
}

func (n *nearby) bell() transport.Doorbell { return n.segment.Doorbell() }
func (n *nearby) rma() rma.Domain          { return n.domain }
func (n *nearby) Interest() (int, int16)   { return n.domain.Socket(), unix.POLLIN }
func (n *nearby) describe() link.Info      { return link.Info{State: link.Ready, Transport: "shm"} }
func (n *nearby) inspect()                 { n.domain.Poll() }
func (n *nearby) tick(bool)                { n.domain.Poll() }

func (n *nearby) Err() error {
	err := n.err
	if err == nil && n.domain.HungUp() {
		err = errHungUp
	}
	return errors.Join(n.Vectored.Err(), err)
}

func (n *nearby) Close() {
	n.segment.Close()
	if n.domain != nil {
		n.domain.Close()
	}
}
