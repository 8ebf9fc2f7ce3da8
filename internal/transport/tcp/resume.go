package tcp

import (
	"errors"
	"fmt"
	"net"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// ErrProtocol marks an error that another connection would not cure.
var ErrProtocol = errors.New("the peer broke the protocol")

var errSuspended = errors.New("no connection")

// Position is how much one end has taken of what the other has sent.
type Position struct {
	Frames uint64 // whole
	Bytes  int    // of the next, its prefix included
}

// Suspend drops the connection and all that has come unread, and returns where the peer must go on from.
func (c *Conn) Suspend() Position {
	c.noteDelivery()
	if c.closeBypass(); c.fd >= 0 {
		// A reset, so that the kernel does not go on sending what will be sent again.
		_ = unix.SetsockoptLinger(c.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
		_ = unix.Close(c.fd)
	}
	in, at := &c.in, Position{Frames: c.in.read}
	if in.open {
		at.Bytes = prefixSize + in.got
	}
	c.fd, c.cipher, c.err, c.out.ackSent = -1, nil, errSuspended, at.Frames
	in.start, in.end, in.emptied, in.pinged = 0, 0, false, false
	return at
}

// Resume takes over an established connection, at whose other end the peer stands at a position.
// If it succeeds it takes over the bypass too, unless that is nil.
func (c *Conn) Resume(established net.Conn, bypass Bypass, theirs Position) error {
	defer established.Close()
	if err := c.out.rewind(theirs); err != nil {
		return err
	}
	sealed, isSealed := established.(*wire.TLSConn)
	if isSealed {
		established = sealed.Socket()
	}
	fd, err := sys.Detach(established.(*net.TCPConn))
	if err != nil {
		return err
	}
	if bypass != nil {
		if err := bypass.Watch(fd); err != nil {
			return errors.Join(err, unix.Close(fd))
		}
	}
	if c.fd, c.bypass, c.err = fd, bypass, nil; isSealed {
		c.cipher = &cipher{conn: c, session: sealed, holding: true}
		sealed.MoveTo(c.cipher)
	}
	return nil
}

func (o *outbound) rewind(to Position) error {
	next, size := &o.frames[to.Frames%maxHeld], 0
	if to.Frames < o.queued {
		size = next.size
	}
	if to.Frames < o.acked || to.Frames > o.queued || to.Bytes < 0 || to.Bytes > size {
		return fmt.Errorf("%w: it stands at %+v, with %d frames sent and %d acknowledged", ErrProtocol, to, o.queued, o.acked)
	}
	o.acknowledge(to.Frames)
	o.delivered = 0 // the peer has dropped what it had not read
	o.written, o.partial, o.unacked, o.refused, o.pingDue = to.Frames, to.Bytes, nil, false, false
	if size > 0 && to.Bytes == size { // it has the prefix of an empty frame
		o.written, o.partial = o.written+1, 0
	}
	return nil
}

// Pulse is what tells whether a connection is moving.
type Pulse struct {
	Sent, Received uint64 // bytes, on all connections so far
	Acknowledged   uint64 // frames
	Waiting        bool   // for an acknowledgement
	Reading        bool   // in the middle of a frame
	PeerLeaving    bool   // it has begun to Settle
}

// Pulse returns the connection's pulse.
func (c *Conn) Pulse() Pulse {
	return Pulse{c.sent, c.received, c.out.acked, c.out.acked < c.out.queued, c.in.open, c.in.fenced}
}

// Ping has the next Flush ask for an acknowledgement.
func (c *Conn) Ping() { c.out.pingDue = true }

// Acknowledge has the next Flush send an acknowledgement, even one that says nothing new.
func (c *Conn) Acknowledge() { c.in.pinged = true }
