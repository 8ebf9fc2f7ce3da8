package tcp

import (
	"errors"
	"fmt"
	"net"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport"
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
	c.closeStream()
	if c.fd >= 0 {
		// A reset, so that the kernel does not go on sending what will be sent again.
		_ = unix.SetsockoptLinger(c.fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
		_ = unix.Close(c.fd)
	}
	in := &c.in
	at := Position{Frames: in.read}
	if in.open {
		at.Bytes = prefixSize + in.got
	}
	c.fd = -1
	c.cipher = nil
	c.err = errSuspended
	c.out.ackSent = at.Frames
	in.start, in.end = 0, 0
	in.emptied, in.pinged = false, false
	return at
}

// Resume takes over an established connection, at whose other end the peer stands at a position.
// If it succeeds it takes over the stream too, unless that is nil.
func (c *Conn) Resume(established net.Conn, stream transport.Stream, theirs Position) error {
	defer established.Close()
	if err := c.out.rewind(theirs); err != nil {
		return err
	}
	fd, err := sys.Detach(socket.TCPConnOf(established))
	if err != nil {
		return err
	}
	if stream != nil {
		if err := stream.Watch(fd); err != nil {
			return errors.Join(err, unix.Close(fd))
		}
	}
	c.fd = fd
	c.stream = stream
	c.err = nil
	if session, ok := established.(*wire.TLSConn); ok {
		c.cipher = &cipher{conn: c, session: session, holding: true}
		session.MoveTo(c.cipher)
	}
	return nil
}

// rewind has the next write begin at the peer's position.
func (o *outbound) rewind(to Position) error {
	size := 0 // of the frame that the peer is in
	if to.Frames < o.queued {
		size = o.frames[to.Frames%maxHeld].size
	}
	if to.Frames < o.acked || to.Frames > o.queued || to.Bytes < 0 || to.Bytes > size {
		return fmt.Errorf("%w: it stands at %+v, with %d frames sent and %d acknowledged", ErrProtocol, to, o.queued, o.acked)
	}
	o.acknowledge(to.Frames)
	o.delivered = 0 // the peer has dropped what it had not read
	o.written, o.partial = to.Frames, to.Bytes
	o.unacked = nil
	o.broken, o.pingDue = false, false
	if size > 0 && to.Bytes == size { // the peer has the prefix of an empty frame
		o.written, o.partial = o.written+1, 0
	}
	return nil
}

// Progress is a snapshot of the counters that tell whether a connection is moving.
type Progress struct {
	Sent, Received uint64 // bytes, on all connections so far
	Acknowledged   uint64 // frames
	Waiting        bool   // for an acknowledgement
	Reading        bool   // in the middle of a frame
	PeerLeaving    bool   // the peer has begun to drain
}

// Progress returns the connection's counters.
func (c *Conn) Progress() Progress {
	return Progress{c.sent, c.received, c.out.acked, c.out.acked < c.out.queued, c.in.open, c.in.fenced}
}

// Ping has the next Flush ask for an acknowledgement.
func (c *Conn) Ping() { c.out.pingDue = true }

// Acknowledge has the next Flush send an acknowledgement, even one that says nothing new.
func (c *Conn) Acknowledge() { c.in.pinged = true }
