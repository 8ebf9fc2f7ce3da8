package sys

import (
	"io"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Hushed reads and writes a socket in Go's poller, without telling the runtime of the system calls, which
// cannot block. That would wake its monitor thread, and double the cost of a heartbeat to an idle process.
type Hushed struct{ syscall.RawConn }

func (h Hushed) Read(b []byte) (int, error) {
	n, err := attempt(h.RawConn.Read, unix.SYS_RECVFROM, b, 0)
	if n == 0 && err == nil && len(b) > 0 {
		err = io.EOF
	}
	return n, err
}

func (h Hushed) Write(b []byte) (written int, err error) {
	for n := 0; written < len(b) && err == nil; written += n {
		n, err = attempt(h.RawConn.Write, unix.SYS_SENDTO, b[written:], unix.MSG_NOSIGNAL)
	}
	return written, err
}

func attempt(whenReady func(func(fd uintptr) bool) error, trap uintptr, b []byte, flags uintptr) (int, error) {
	var n uintptr
	var errno syscall.Errno
	if err := whenReady(func(fd uintptr) bool {
		n, _, errno = unix.RawSyscall6(trap, fd, uintptr(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b)), flags, 0, 0)
		return errno != unix.EAGAIN
	}); err != nil {
		return 0, err
	}
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

// Retransmitting reports whether a connection's kernel is sending data again that has not been acknowledged.
// A packet that this host's own firewall drops is retried as a probe.
func Retransmitting(conn syscall.Conn) (so bool) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	_ = raw.Control(func(fd uintptr) { // which fails only if the connection is closed
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		so = err == nil && (info.Retransmits > 0 || info.Probes > 0 && info.Snd_wnd > 0)
	})
	return so
}
