package sys

import (
	"fmt"
	"io"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// RawSocket reads and writes a socket that is in Go's poller with raw system calls, which the runtime is not told of. That
// is safe because they cannot block. Telling the runtime would wake its monitor thread, and double the cost of a
// heartbeat to an idle process.
type RawSocket struct{ syscall.RawConn }

func (h RawSocket) Read(b []byte) (int, error) {
	n, err := callWhenReady(h.RawConn.Read, unix.SYS_RECVFROM, b, 0)
	if n == 0 && err == nil && len(b) > 0 {
		err = io.EOF
	}
	return n, err
}

func (h RawSocket) Write(b []byte) (written int, err error) {
	for n := 0; written < len(b) && err == nil; written += n {
		n, err = callWhenReady(h.RawConn.Write, unix.SYS_SENDTO, b[written:], unix.MSG_NOSIGNAL)
	}
	return written, err
}

// callWhenReady makes a recvfrom or sendto, and lets the poller's whenReady repeat it for as long as it would block.
func callWhenReady(whenReady func(func(fd uintptr) bool) error, trap uintptr, b []byte, flags uintptr) (int, error) {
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
func Retransmitting(conn syscall.Conn) (retransmitting bool) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	_ = raw.Control(func(fd uintptr) { // which fails only if the connection is closed
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		retransmitting = err == nil && (info.Retransmits > 0 || info.Probes > 0 && info.Snd_wnd > 0)
	})
	return retransmitting
}

// Detach returns a duplicate of a socket's descriptor. The duplicate is not in Go's poller, which would wake a thread for
// every packet.
func Detach(socket syscall.Conn) (fd int, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return -1, err
	}
	controlErr := raw.Control(func(own uintptr) { fd, err = unix.FcntlInt(own, unix.F_DUPFD_CLOEXEC, 0) })
	if controlErr != nil {
		return -1, controlErr
	}
	if err != nil {
		return -1, fmt.Errorf("duplicate socket: %w", err)
	}
	return fd, nil
}
