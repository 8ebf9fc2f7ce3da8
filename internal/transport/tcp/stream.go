package tcp

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"
)

// transferOnStream is transfer for a connection that has a stream.
func (c *Conn) transferOnStream(writing bool, parts []unix.Iovec) (n int, err error) {
	views := c.views[:0]
	for _, part := range parts {
		views = append(views, unsafe.Slice(part.Base, part.Len))
	}
	c.views = views
	if writing {
		n = c.stream.Write(views)
	} else {
		n = c.stream.Read(views)
	}
	clear(views)
	return n, c.streamError(n)
}

// streamError returns the error of a call of the stream that has moved that many bytes.
func (c *Conn) streamError(moved int) error {
	switch {
	case moved > 0:
		return nil
	case c.stream.Err() != nil:
		return c.stream.Err()
	case c.hungUp:
		return errClosedByPeer
	}
	return nil
}

// streamInterest is Interest for a connection that has a stream. Nothing is ever sent on the socket
// beside it, so a socket that has anything to read has been closed by the peer.
func (c *Conn) streamInterest() (int, int16) {
	var b [1]byte
	if _, err := unix.Read(c.fd, b[:]); !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
		c.hungUp = true
	}
	if fd, ready := c.stream.Arm(c.out.needsRoom()); !ready && !c.hungUp {
		return fd, unix.POLLIN
	}
	return c.fd, unix.POLLOUT // an idle socket is always writable, so the caller does not sleep
}

func (c *Conn) closeStream() {
	if c.stream != nil {
		c.stream.Close()
	}
	c.stream = nil
	c.hungUp = false
}
