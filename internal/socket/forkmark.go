package socket

import (
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// forkMark marks every socket as tutti's, so that a forked child can find and close them. If the child held them open,
// peers would not see its parent's death. The mark is a receive timeout in seconds, which a non-blocking socket ignores.
// capi/shim/fork.c has the same number.
const forkMark = 7632244

func mark(_, _ string, socket syscall.RawConn) error {
	return socket.Control(func(fd uintptr) {
		// If this fails, peers still find such a death by its silence.
		_ = unix.SetsockoptTimeval(int(fd), unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: forkMark})
	})
}

// markAccepted marks a Unix socket, which unlike a TCP one inherits nothing from its listener.
func markAccepted(conn net.Conn) {
	if local, ok := conn.(*net.UnixConn); ok {
		if socket, err := local.SyscallConn(); err == nil {
			_ = mark("", "", socket)
		}
	}
}
