package e2e

import (
	"io"
	"net"
	"os/exec"
	"regexp"
	"sync"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// forward passes the connections that a listener takes on to an address, as a container's proxy does, until it exits.
func forward(listener net.Listener, to string) (exit func()) {
	var open []net.Conn
	accepting := make(chan struct{})
	go func() {
		defer close(accepting)
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", to)
			if err != nil {
				_ = near.Close()
				continue
			}
			open = append(open, near, far)
			go func() { _, _ = io.Copy(near, far); _ = near.Close() }()
			go func() { _, _ = io.Copy(far, near); _ = far.Close() }()
		}
	}()
	return sync.OnceFunc(func() {
		_ = listener.Close()
		<-accepting
		for _, conn := range open {
			_ = conn.Close()
		}
	})
}

// listensAt returns the address on loopback of a rank's port.
func (p *process) listensAt() string {
	need.Program(p.t, "ss")
	sockets, err := exec.Command("ss", "--listening", "--tcp", "--numeric", "--processes").Output()
	must(p.t, err)
	return string(regexp.MustCompile(`(127\.0\.0\.1:\d+) .*pid=` + p.pid() + `,`).FindSubmatch(sockets)[1])
}

// A proxy that exits ends its connections in order and then refuses, just as a dead rank does.
func TestProxiesThatExitLeaveExactlyOneSideRunning(t *testing.T) {
	t.Parallel()
	var j job
	var fronts []net.Listener
	var exits []func()
	for range 2 {
		front, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		t.Cleanup(func() { _ = front.Close() })
		p := spawn(t, nil, silenceSetting, "TUTTI_ADVERTISED_ADDRESS="+front.Addr().String())
		j, fronts = append(j, p), append(fronts, front)
	}
	for rank, p := range j {
		job{p}.do(order{Do: "make an ID"}) // which opens its port
		exits = append(exits, forward(fronts[rank], p.listensAt()))
		t.Cleanup(exits[rank])
	}
	j.init().verify()
	for _, exit := range exits {
		exit()
	}
	j[1].tell(order{Do: "repair", Time: 3 * time.Second})
	j[1:].fail("deadline")
	j.repair(1)
}
