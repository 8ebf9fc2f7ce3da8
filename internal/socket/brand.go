package socket

import (
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// Brand marks every socket as tutti's, so that a forked child can find and close them. Held open there, they
// would hide its parent's death. It is a receive timeout in seconds, which a non-blocking socket ignores.
// capi/shim/fork.c has the same number.
const Brand = 7632244

func brand(_, _ string, socket syscall.RawConn) error {
	return socket.Control(func(fd uintptr) {
		_ = unix.SetsockoptTimeval(int(fd), unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: Brand}) // such a death would still be a silence
	})
}

// brandAccepted is for Unix sockets, which inherit nothing from their listener.
func brandAccepted(conn net.Conn) {
	if local, ok := conn.(*net.UnixConn); ok {
		if socket, err := local.SyscallConn(); err == nil {
			_ = brand("", "", socket)
		}
	}
}
