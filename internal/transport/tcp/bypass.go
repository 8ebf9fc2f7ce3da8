package tcp

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Bypass is a faster stream of bytes that runs beside a connection, and carries the
// same frames in its place. The socket then only shows when the peer has given up.
// No method blocks.
type Bypass interface {
	// Write and Read move what they can, and may change parts.
	Write(parts [][]byte) int
	Read(parts [][]byte) int
	// Err returns what broke the stream.
	Err() error
	// Watch adds a socket to what the descriptor from Arm shows.
	Watch(socket int) error
	// Arm returns a descriptor that will be readable when there is news, and whether there is some already.
	Arm(writing bool) (fd int, ready bool)
	Close()
}

// bypassed is transfer, on the bypass.
func (c *Conn) bypassed(writing bool, parts []unix.Iovec) (n int, err error) {
	views := c.views[:0]
	for _, part := range parts {
		views = append(views, unsafe.Slice(part.Base, part.Len))
	}
	c.views = views
	if writing {
		n = c.bypass.Write(views)
	} else {
		n = c.bypass.Read(views)
	}
	clear(views)
	switch {
	case n > 0:
		return n, nil
	case c.bypass.Err() != nil:
		return 0, c.bypass.Err()
	case c.hungUp:
		return 0, errClosedByPeer
	}
	return 0, nil
}

func (c *Conn) bypassedInterest() (int, int16) {
	var b [1]byte
	if _, err := unix.Read(c.fd, b[:]); !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
		c.hungUp = true
	}
	if fd, ready := c.bypass.Arm(c.out.unwritten()); !ready && !c.hungUp {
		return fd, unix.POLLIN
	}
	return c.fd, unix.POLLOUT // which an idle socket always is
}

func (c *Conn) closeBypass() {
	if c.bypass != nil {
		c.bypass.Close()
	}
	c.bypass, c.hungUp = nil, false
}
