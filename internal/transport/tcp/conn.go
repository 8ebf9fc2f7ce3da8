// Package tcp carries frames over a TCP connection, with non-blocking system
// calls on the caller's goroutine.
//
// Frames are numbered and acknowledged, and a sender holds each until it is
// acknowledged: a small one as a copy in the replay ring, a large one in the
// caller's buffer. So all that the peer may lack can be sent again, on another connection.
package tcp

import (
	"net"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// MaxPayload is the size of the largest frame's payload.
const MaxPayload = 512 << 10

// prefix begins everything on the connection.
type prefix struct {
	number uint64 // of this frame, from 1; 0 in a bare acknowledgement
	ack    uint64 // how many frames the sender has read whole
	size   uint32 // of the payload
	flags  uint32
	header wire.Header
}

const prefixSize = int(unsafe.Sizeof(prefix{}))

const (
	// ackNow asks for an acknowledgement that does not wait for a frame to ride on.
	ackNow = 1 << iota
	// fence marks an empty frame that is there only to be acknowledged.
	fence
)

// Conn implements transport.Socket.
type Conn struct {
	fd  int
	err error
	out outbound
	in  inbound

	cipher *cipher // nil without TLS
	bypass Bypass  // nil if frames take the socket
	hungUp bool
	views  [][]byte

	vector []unix.Iovec // for the next system call

	sent, received uint64 // bytes
}

// New returns a suspended Conn, with a replay ring of the given size. Resume gives it a connection.
func New(replaySize int) *Conn {
	return &Conn{fd: -1, err: errSuspended, out: outbound{replay: make([]byte, max(replaySize, minReplay))}, vector: make([]unix.Iovec, 0, 32)}
}

// MaxPayload implements transport.Conn.
func (c *Conn) MaxPayload() int { return MaxPayload }

// Interest implements transport.Socket.
func (c *Conn) Interest() (int, int16) {
	if c.bypass != nil {
		return c.bypassedInterest()
	}
	if c.out.unwritten() || c.cipher != nil && (c.cipher.holding || c.cipher.unsent() && !c.out.refused) {
		return c.fd, unix.POLLIN | unix.POLLOUT
	}
	return c.fd, unix.POLLIN
}

// Err implements transport.Conn.
func (c *Conn) Err() error { return c.err }

// Close implements transport.Conn.
func (c *Conn) Close() {
	if c.closeBypass(); c.fd >= 0 {
		_ = unix.Close(c.fd)
	}
	c.fd, c.cipher, c.err, c.out = -1, nil, net.ErrClosed, outbound{}
}

func iovec(b []byte) unix.Iovec { return unix.Iovec{Base: unsafe.SliceData(b), Len: uint64(len(b))} }

// transfer moves what it can of the vector without waiting, and empties it.
func (c *Conn) transfer(writing bool) (n int, err error) {
	switch {
	case c.bypass != nil:
		n, err = c.bypassed(writing, c.vector)
	case c.cipher == nil:
		n, err = c.call(writing, c.vector)
	case writing:
		n, err = c.cipher.write(c.vector)
	default:
		n, err = c.cipher.read(c.vector)
	}
	c.dropVector()
	return n, err
}

func (c *Conn) dropVector() {
	for i := range c.vector {
		c.vector[i].Base = nil // so that it keeps no buffer alive
	}
	c.vector = c.vector[:0]
}

// call makes one send or receive call. The socket never blocks, so it need not tell the scheduler.
func (c *Conn) call(writing bool, parts []unix.Iovec) (int, error) {
	var single, vectored, flags uintptr = unix.SYS_RECVFROM, unix.SYS_RECVMSG, 0
	if writing {
		single, vectored, flags = unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.MSG_NOSIGNAL
	}
	var n uintptr
	var errno unix.Errno
	if len(parts) == 1 {
		n, _, errno = unix.RawSyscall6(single, uintptr(c.fd), uintptr(unsafe.Pointer(parts[0].Base)), uintptr(parts[0].Len), flags, 0, 0)
	} else {
		message := unix.Msghdr{Iov: &parts[0], Iovlen: uint64(len(parts))}
		n, _, errno = unix.RawSyscall(vectored, uintptr(c.fd), uintptr(unsafe.Pointer(&message)), flags)
	}
	switch {
	case errno == unix.EAGAIN || errno == unix.EINTR || errno == unix.ENOBUFS || errno == unix.ENOMEM:
		return 0, nil
	case errno != 0:
		return 0, errno
	case n == 0:
		return 0, errClosedByPeer
	}
	return int(n), nil
}
