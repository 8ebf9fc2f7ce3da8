package socket

import (
	"net"
	"os"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// BBR paces what it sends with timers, even where a connection never leaves the machine and there is nothing to
// congest. That can cost up to a third of the speed. A socket that has once had BBR stays paced. So where it is the
// default, sockets start with Reno, and those that turn out to lead to another machine go back.
const paced, unpaced = "bbr", "reno"

var systemPaces = sync.OnceValue(func() bool {
	name, _ := os.ReadFile("/proc/sys/net/ipv4/tcp_congestion_control")
	return strings.TrimSpace(string(name)) == paced
})

// prepare sets the options of a socket that is about to listen or connect.
func prepare(network, address string, socket syscall.RawConn) error {
	if strings.HasPrefix(network, "tcp") && systemPaces() {
		switchCongestion(socket, paced, unpaced)
	}
	return mark(network, address, socket)
}

// paceIfRemote gives BBR back to a socket that has connected or been accepted, if it leads to another machine.
func paceIfRemote(conn net.Conn) {
	established, isTCP := conn.(*net.TCPConn)
	if !isTCP || !systemPaces() || withinMachine(conn) {
		return
	}
	if socket, err := established.SyscallConn(); err == nil {
		switchCongestion(socket, unpaced, paced)
	}
}

func withinMachine(conn net.Conn) bool {
	local, _ := conn.LocalAddr().(*net.TCPAddr)
	remote, _ := conn.RemoteAddr().(*net.TCPAddr)
	return local != nil && remote != nil && (remote.IP.IsLoopback() || remote.IP.Equal(local.IP))
}

// switchCongestion changes a socket's congestion control, unless it has a third kind, which an IP route may have chosen.
// A route's own choice of Reno cannot be told from this package's.
func switchCongestion(socket syscall.RawConn, from, to string) {
	_ = socket.Control(func(fd uintptr) { // a socket works with either
		if now, _ := unix.GetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION); now == from {
			_ = unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, to)
		}
	})
}
