package tcp

import (
	"net"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// MaxPayload is the size of the largest payload that suits a socket. A frame that was queued for a stream may be larger.
const MaxPayload = 512 << 10

// prefix begins every frame, and is all of a bare acknowledgement. It travels as it lies in memory.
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
	// fence marks the empty frame that Drain sends last. Its acknowledgement shows that the peer has read everything.
	fence
)

// Conn implements transport.Socket and transport.Vectored. While it is suspended it has no socket, and keeps its frames.
type Conn struct {
	fd  int // -1 while the Conn is suspended
	err error
	out outbound
	in  inbound

	cipher *cipher          // nil without TLS
	stream transport.Stream // nil if the frames take the socket
	hungUp bool             // the peer has closed the socket beside the stream
	views  [][]byte         // the vector, in the form that a stream takes

	vector []unix.Iovec // for the next system call

	sent, received uint64 // bytes
}

// New returns a suspended Conn, with a replay ring of the given size. Resume gives it a connection.
func New(replaySize int) *Conn {
	return &Conn{
		fd:     -1,
		err:    errSuspended,
		out:    outbound{replay: make([]byte, max(replaySize, minReplay))},
		vector: make([]unix.Iovec, 0, 32),
	}
}

// MaxPayload implements transport.Conn.
func (c *Conn) MaxPayload() int { return MaxPayload }

// Interest implements transport.Socket.
func (c *Conn) Interest() (int, int16) {
	if c.stream != nil {
		return c.streamInterest()
	}
	if c.out.needsRoom() || c.cipher != nil && (c.cipher.holding || c.cipher.unsent() && !c.out.broken) {
		return c.fd, unix.POLLIN | unix.POLLOUT
	}
	return c.fd, unix.POLLIN
}

// Err implements transport.Conn.
func (c *Conn) Err() error { return c.err }

// Close implements transport.Conn.
func (c *Conn) Close() {
	c.closeStream()
	if c.fd >= 0 {
		_ = unix.Close(c.fd)
	}
	c.fd = -1
	c.cipher = nil
	c.err = net.ErrClosed
	c.out = outbound{}
}

func iovec(b []byte) unix.Iovec { return unix.Iovec{Base: unsafe.SliceData(b), Len: uint64(len(b))} }

// transfer moves what it can of the vector without waiting, and empties it.
func (c *Conn) transfer(writing bool) (n int, err error) {
	switch {
	case c.stream != nil:
		n, err = c.transferOnStream(writing, c.vector)
	case c.cipher == nil:
		n, err = c.syscall(writing, c.vector)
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

// syscall makes one send or receive call. The socket never blocks, so the call is a raw one, of which Go's scheduler is not told.
func (c *Conn) syscall(writing bool, parts []unix.Iovec) (int, error) {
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

// skipBytes returns what is left of a part after skipping some bytes, and how many are left to skip.
func skipBytes(part []byte, skip int) ([]byte, int) {
	return part[min(skip, len(part)):], max(skip-len(part), 0)
}
