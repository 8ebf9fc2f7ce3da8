package socket

import (
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/wire"
)

func congestionOf(conn net.Conn) (name string) {
	if socket, err := conn.(*net.TCPConn).SyscallConn(); err == nil {
		_ = socket.Control(func(fd uintptr) { name, _ = unix.GetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION) })
	}
	return name
}

func TestNeitherEndOfALocalConnectionHasBBR(t *testing.T) {
	system, err := os.ReadFile("/proc/sys/net/ipv4/tcp_congestion_control")
	check(t, err)
	want := strings.TrimSpace(string(system))
	if want == "bbr" {
		want = "reno"
	}
	p, err := Open([]netip.Addr{loopback}, Range{})
	check(t, err)
	defer p.Close()
	p.Handle(target.Route, target.Secret, func(conn net.Conn, hello wire.Hello) { saying(congestionOf(conn))(conn, hello) })

	conn, err := Dial(within(t, patience), []netip.AddrPort{netip.AddrPortFrom(loopback, p.Number())}, target)
	check(t, err)
	defer conn.Close()
	accepted, err := io.ReadAll(conn)
	check(t, err)
	if congestionOf(conn) != want || string(accepted) != want {
		t.Errorf("the dialer has %s and the listener %s, want %s", congestionOf(conn), accepted, want)
	}
}
