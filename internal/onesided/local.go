package onesided

import (
	"context"
	"errors"
	"fmt"
	"net"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/rma"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/link"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// localConn is the connection to an agent on this host. Frames go through a pair of rings in shared memory.
// A Unix socket beside them carries the file descriptors of shareable memory, and its end shows the peer's death.
type localConn struct {
	transport.Vectored
	segment *shm.Segment // holds the rings and the doorbells
	domain  *rma.Local   // owns the socket
}

// connectLocal makes the connection to a peer on this host.
func (s *linkSetup) connectLocal(ctx context.Context, p *peer) (peerConn, error) {
	unixConn, err := s.connectUnix(ctx, p.number)
	if err != nil {
		return nil, err
	}
	defer unixConn.Close()
	c := new(localConn)
	err = socket.WithContext(ctx, unixConn, func() error { return c.attach(unixConn, p) })
	if err == nil {
		err = s.faults().RefuseShm()
	}
	err = s.exchangeStatus(err)
	if err != nil {
		if c.segment != nil {
			c.Close()
		}
		return nil, err
	}
	c.Vectored = withFaults(c.Vectored.(*shm.Conn), s.faults(), p.wake)
	return c, nil
}

// connectUnix connects the two agents by a Unix socket. The leader listens, at an abstract name that serves only this link.
func (s *linkSetup) connectUnix(ctx context.Context, number uint64) (unixConn *net.UnixConn, err error) {
	a := s.agent
	name := fmt.Sprintf("@tutti-agent-%x-%d", min(a.info.Incarnation, s.theirs.Incarnation), number)
	target := socket.Target{Secret: a.secret, Route: wire.Route{Purpose: wire.Segment, Token: number}}
	if !a.leads(&s.theirs) {
		if err = s.exchangeStatus(nil); err != nil {
			return nil, err
		}
		unixConn, err = socket.DialUnix(ctx, name, target)
		err = s.exchangeStatus(err)
		if err != nil && unixConn != nil {
			_ = unixConn.Close()
		}
		return unixConn, err
	}
	accepted := make(chan net.Conn)
	listener, err := socket.OpenAt("unix", name)
	if err == nil {
		defer listener.Close()
		listener.Handle(target.Route, a.secret, func(conn net.Conn, _ wire.Hello) {
			select {
			case accepted <- conn:
			case <-ctx.Done():
				_ = conn.Close()
			}
		})
	}
	err = s.exchangeStatus(err) // whether this end listens
	if err == nil {
		err = s.exchangeStatus(nil) // whether the other has dialed
	}
	if err != nil {
		return nil, err
	}
	select {
	case conn := <-accepted:
		return conn.(*net.UnixConn), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// attach maps the rings, which the leader makes and passes over the socket. It then keeps a duplicate of the socket.
func (c *localConn) attach(unixConn *net.UnixConn, p *peer) (err error) {
	values := p.agent.values
	var descriptors shm.Descriptors
	self := 0
	if !p.agent.leads(&p.info) {
		self = 1
		descriptors, err = shm.Receive(unixConn, 2, true)
	} else {
		descriptors, err = shm.CreatePair()
		if err == nil {
			err = descriptors.Send(unixConn)
		}
	}
	defer descriptors.Close()
	if err != nil {
		return err
	}
	if c.segment, err = descriptors.MapPair(self); err != nil {
		return err
	}
	c.Vectored = c.segment.Conn(1 - self)
	fd, err := sys.Detach(unixConn)
	if err != nil {
		return err
	}
	c.domain = rma.NewLocal(fd, values.IPC, func(reason error) {
		values.Log.Warn("tutti: device memory will be staged through the host", "agent", p.address, "reason", reason)
	})
	return nil
}

func (c *localConn) doorbell() transport.Doorbell { return c.segment.Doorbell() }
func (c *localConn) rma() rma.Domain              { return c.domain }
func (c *localConn) Interest() (int, int16)       { return c.domain.Socket(), unix.POLLIN }
func (c *localConn) info() link.Info              { return link.Info{State: link.Ready, Transport: "shm"} }
func (c *localConn) poll()                        { c.domain.Poll() }
func (c *localConn) tick(bool)                    { c.domain.Poll() }

func (c *localConn) Err() error {
	if c.domain.HungUp() {
		return errors.Join(c.Vectored.Err(), errHungUp)
	}
	return c.Vectored.Err()
}

func (c *localConn) Close() {
	c.segment.Close()
	if c.domain != nil {
		c.domain.Close()
	}
}
