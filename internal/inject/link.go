package inject

import (
	"context"
	"net"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/inject/rule"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/transport/link"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Links returns the configuration of a set of links on which faults strike the dials, and the frames that this rank sends.
func (s Site) Links(inner link.Config) link.Config {
	if s.Set == nil {
		return inner
	}
	config := inner
	config.Dial = func(ctx context.Context, peer int) (net.Conn, error) {
		if err := s.refusal(kind.TCP, peer, 0); err != nil {
			return nil, err
		}
		return inner.Dial(ctx, peer)
	}
	config.Ready = func(peer int, conn transport.Conn) {
		inner.Ready(peer, &linkConn{Link: conn.(*link.Link), site: s, peer: peer, wake: func() { inner.Wake(peer) }})
	}
	return config
}

// Accept wraps link.Set.Accept, so that faults strike the connections that peers dial.
func (s Site) Accept(inner func(peer int, conn net.Conn)) func(peer int, conn net.Conn) {
	if s.Set == nil {
		return inner
	}
	return func(peer int, conn net.Conn) {
		if s.refusal(kind.TCP, peer, 0) != nil {
			_ = conn.Close()
			return
		}
		inner(peer, conn)
	}
}

// linkConn is a link whose frames are struck by the rules of whichever transport it is on.
// A link moves bytes only within its user's calls. So withholding Flush holds back what is sent, and withholding Peek
// and Read as well silences the connection, which the link's watchdog then finds as it would a real silence.
type linkConn struct {
	*link.Link
	site Site
	peer int
	wake func()

	strike     rule.Strike // the stall or delay that struck last
	connection uint64      // the connection that it struck, with which it ends
	released   uint64      // what Flush last returned
}

// held reports whether a stall or a delay is in force.
func (c *linkConn) held() bool {
	if !c.strike.Holds() {
		return false
	}
	if present, _ := c.Connection(); present != c.connection {
		c.strike = rule.Strike{}
		return false
	}
	return true
}

func (c *linkConn) stalled() bool { return c.held() && c.strike.Fault == rule.Stall }

func (c *linkConn) Send(header *wire.Header, payload []byte) bool {
	return c.SendParts(header, [][]byte{payload})
}

func (c *linkConn) SendParts(header *wire.Header, parts [][]byte) bool {
	queued := c.Link.SendParts(header, parts)
	if queued {
		c.strikeFrame()
	}
	return queued
}

func (c *linkConn) SendMirrored(header *wire.Header, payload []byte, mirror transport.Mirror) bool {
	queued := c.Link.SendMirrored(header, payload, mirror)
	if queued {
		c.strikeFrame()
	}
	return queued
}

// strikeFrame consults the rules about the frame that has just been queued.
func (c *linkConn) strikeFrame() {
	connection, transport := c.Connection()
	switch strike := c.site.sending(transport, c.peer, c.wake); {
	case strike.Fault == "" || connection == 0:
	case strike.Fault == rule.Reset:
		c.Link.Flush() // so that the reset finds the frame on its way
		c.Reset(ErrInjected)
	case !c.held():
		c.strike, c.connection = strike, connection
	}
}

func (c *linkConn) Flush() uint64 {
	if !c.held() {
		c.released = c.Link.Flush()
	}
	return c.released
}

func (c *linkConn) Peek() (*wire.Header, int) {
	if c.stalled() {
		return nil, 0
	}
	return c.Link.Peek()
}

func (c *linkConn) Read(dst []byte) (int, bool) { return c.ReadParts([][]byte{dst}) }

func (c *linkConn) ReadParts(parts [][]byte) (int, bool) {
	if c.stalled() {
		return 0, false
	}
	return c.Link.ReadParts(parts)
}

func (c *linkConn) ReadMirrored(dst []byte, mirror transport.Mirror) (int, bool) {
	if c.stalled() {
		return 0, false
	}
	return c.Link.ReadMirrored(dst, mirror)
}

func (c *linkConn) Interest() (int, int16) {
	fd, events := c.Link.Interest()
	switch {
	case c.stalled():
		return -1, 0
	case c.held():
		return fd, unix.POLLIN
	}
	return fd, events
}

func (c *linkConn) Drain() bool {
	if c.held() {
		c.BeginUnlink()
		return false
	}
	return c.Link.Drain()
}
