package transport_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/transport/link"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
	"github.com/tutti-ccl/tutti/internal/transport/tcp"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// pairs makes the two ends of each kind of connection. A new transport adds a row.
var pairs = []struct {
	name   string
	oneEnd bool
	open   func(t *testing.T) (a, b transport.Conn)
}{
	{name: "shm on the heap", open: heapPair}, // where the race detector sees it
	{name: "shm mapped", open: func(t *testing.T) (a, b transport.Conn) { return mappedPair(t, 2) }},
	{name: "shm with small rings", open: func(t *testing.T) (a, b transport.Conn) { return mappedPair(t, 100) }},
	{name: "shm with single copy", open: func(*testing.T) (a, b transport.Conn) { return singleCopyPair(false) }},
	{name: "shm with single copy refused", open: func(*testing.T) (a, b transport.Conn) { return singleCopyPair(true) }},
	{name: "loopback", oneEnd: true, open: func(*testing.T) (a, b transport.Conn) { c := shm.Loopback(); return c, c }},
	{name: "tcp", open: func(t *testing.T) (a, b transport.Conn) { return tcpPair(t, 512<<10, 0, false) }},
	{name: "tls", open: func(t *testing.T) (a, b transport.Conn) { return tcpPair(t, 512<<10, 0, true) }},
	{name: "tls with tiny buffers", open: func(t *testing.T) (a, b transport.Conn) { return tcpPair(t, 0, 4<<10, true) }},
	{name: "tcp with an odd ring", open: func(t *testing.T) (a, b transport.Conn) { return tcpPair(t, 512<<10/7, 0, false) }},
	{name: "tcp with tiny buffers", open: func(t *testing.T) (a, b transport.Conn) { return tcpPair(t, 0, 4<<10, false) }},
	{name: "a link over tcp", open: func(t *testing.T) (a, b transport.Conn) { return linkPair(t, nil) }},
}

// eachPair runs a test on every kind of connection, or on those that have two ends.
func eachPair(t *testing.T, twoEnds bool, test func(t *testing.T, a, b transport.Conn)) {
	for _, pair := range pairs {
		if twoEnds && pair.oneEnd {
			continue
		}
		t.Run(pair.name, func(t *testing.T) {
			a, b := pair.open(t)
			defer a.Close()
			defer b.Close()
			test(t, a, b)
		})
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func heapPair(*testing.T) (a, b transport.Conn) {
	memory := make([]byte, shm.Size(2))
	return shm.View(memory, 2, 0, nil).Conn(1), shm.View(memory, 2, 1, nil).Conn(0)
}

func singleCopyPair(refused bool) (a, b transport.Conn) {
	memory := make([]byte, shm.Size(2))
	end := func(self int) transport.Conn {
		c := shm.View(memory, 2, self, nil).Conn(1 - self)
		c.EnableSingleCopy()
		if refused {
			c.Revoke()
		}
		return c
	}
	return end(0), end(1)
}

// mapped takes its mapping with it when it closes, as a process that exits does.
type mapped struct {
	transport.Conn
	segment *shm.Segment
}

func (m mapped) Close() {
	m.Conn.Close()
	m.segment.Close()
}

func mappedPair(t *testing.T, ranks int) (a, b transport.Conn) {
	descriptors, err := shm.Create(ranks, false)
	check(t, err)
	defer descriptors.Close()
	end := func(self, peer int) transport.Conn {
		segment, err := descriptors.Map(ranks, self)
		check(t, err)
		return mapped{segment.Conn(peer), segment}
	}
	return end(0, ranks-1), end(ranks-1, 0)
}

func tcpPair(t *testing.T, replaySize, socketBuffer int, encrypted bool) (a, b transport.Conn) {
	shrink := func(_, _ string, raw syscall.RawConn) (err error) {
		if socketBuffer == 0 {
			return nil
		}
		controlErr := raw.Control(func(fd uintptr) {
			err = errors.Join(
				unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer),
				unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer),
				// With room for only one segment, each would wait for a delayed acknowledgement.
				unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, socketBuffer/4+1))
		})
		return errors.Join(err, controlErr)
	}
	config := net.ListenConfig{Control: shrink}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(t.Context(), "tcp", "127.0.0.1:0")
	check(t, err)
	defer listener.Close()
	end := func(conn net.Conn, dialed bool) transport.Conn {
		framed := tcp.New(replaySize)
		var err error
		if encrypted {
			conn, err = wire.StartTLS(conn, wire.SecretOf("a secret"), dialed)
		}
		if err := errors.Join(err, framed.Resume(conn, nil, tcp.Position{})); err != nil {
			t.Error(err)
		}
		return framed
	}
	dialed, err := (&net.Dialer{Control: shrink}).Dial("tcp", listener.Addr().String())
	check(t, err)
	accepted, err := listener.Accept()
	check(t, err)
	other := make(chan transport.Conn)
	go func() { other <- end(accepted, false) }()
	return end(dialed, true), <-other
}

// linkPair uses RDMA if it is given each end's devices.
func linkPair(t *testing.T, devices [][]string) (a, b transport.Conn) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer listener.Close()
	ends := [2]chan transport.Conn{make(chan transport.Conn, 1), make(chan transport.Conn, 1)}
	var sets [2]*link.Set
	for rank := range sets {
		allowed := kind.SetOf(kind.TCP)
		var providers []transport.Provider
		if devices != nil {
			allowed = kind.SetOf(kind.RDMA)
			ports := verbs.Config{System: verbs.Host, Devices: devices[rank], GID: -1, Timeout: 20, Retries: 7, ProbeLimit: 10 * time.Second}
			providers = append(providers, &verbs.Provider{Config: ports, RingSize: 128 << 10})
		}
		sets[rank] = link.NewSet(link.Config{
			Providers: providers, Allowed: func(int) kind.Set { return allowed },
			Rank: rank, Limit: func() time.Duration { return time.Minute }, Stall: time.Minute, Patience: time.Minute,
			ReplaySize: 512 << 10,
			Log:        slog.New(slog.DiscardHandler),
			Dial:       func(context.Context, int) (net.Conn, error) { return net.Dial("tcp", listener.Addr().String()) },
			Ready:      func(_ int, conn transport.Conn) { ends[rank] <- conn }, Wake: func(int) {}, Halted: func() bool { return false },
		})
		t.Cleanup(sets[rank].Close)
	}
	go func() {
		if conn, err := listener.Accept(); err == nil {
			sets[1].Accept(0, conn)
		}
	}()
	check(t, sets[0].Build([]int{1})[1])
	return <-ends[0], <-ends[1]
}
