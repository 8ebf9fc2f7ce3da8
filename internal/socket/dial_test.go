package socket

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/wire"
)

const patience = 30 * time.Second

var (
	loopback = netip.MustParseAddr("127.0.0.1")
	target   = Target{Secret: wire.Key{1}.Secret(), Route: wire.Route{Token: 2, Purpose: wire.Link}, From: 3, Incarnation: wire.Self}
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

// saying returns a handler that tells the dialer whom it reached.
func saying(name string) Handler {
	return func(conn net.Conn, _ wire.Hello) {
		_, _ = io.WriteString(conn, name)
		_ = conn.Close()
	}
}

func expectAnswer(t *testing.T, to Target, want string, addresses ...netip.AddrPort) {
	t.Helper()
	conn, err := Dial(within(t, patience), addresses, to)
	check(t, err)
	defer conn.Close()
	check(t, conn.SetDeadline(time.Now().Add(patience)))
	if got, err := io.ReadAll(conn); string(got) != want || err != nil {
		t.Fatalf("reached %q, %v; want %q", got, err, want)
	}
}

func serving(t *testing.T, secret wire.Secret, name string) netip.AddrPort {
	p, err := OpenAt("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(p.Close)
	p.Handle(target.Route, secret, saying(name))
	return netip.AddrPortFrom(loopback, p.Number())
}

// refusing holds a port without listening, so that no one else can be there.
func refusing(t *testing.T) netip.AddrPort {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	check(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	check(t, unix.Bind(fd, &unix.SockaddrInet4{Addr: loopback.As4()}))
	bound, err := unix.Getsockname(fd)
	check(t, err)
	return netip.AddrPortFrom(loopback, uint16(bound.(*unix.SockaddrInet4).Port))
}

func silent(t *testing.T) netip.AddrPort {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return netip.AddrPortFrom(loopback, number(listener))
}

func TestDialFallsThroughToTheMember(t *testing.T) {
	expectAnswer(t, target, "member", refusing(t), silent(t), serving(t, wire.Key{9}.Secret(), "outsider"), serving(t, target.Secret, "member"))
}

func TestDialErrorListsEveryAddress(t *testing.T) {
	addresses := []netip.AddrPort{refusing(t), serving(t, wire.Key{9}.Secret(), "outsider"), silent(t)}
	_, err := Dial(within(t, time.Second), addresses, target)
	for i, cause := range []error{syscall.ECONNREFUSED, wire.ErrUnauthenticated, errNoAnswer} {
		if want := addresses[i].String() + " (" + cause.Error() + ")"; !errors.Is(err, cause) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want it to have %s", err, want)
		}
	}
}

func TestRestartedProcessCountsAsGone(t *testing.T) {
	earlier := target
	earlier.Incarnation += 2
	addresses := []netip.AddrPort{refusing(t), serving(t, target.Secret, "restarted")}
	if _, err := Dial(within(t, patience), addresses, earlier); !Refused(err) {
		t.Errorf("got %v, want it gone", err)
	}
}

func TestGoneNeedsProofAtEveryAddress(t *testing.T) {
	refused := Attempt{Err: syscall.ECONNREFUSED}
	for _, test := range []struct {
		err  error
		want bool
	}{
		{DialError{refused, {Err: wire.ErrUnauthenticated}, {Err: wire.IncompatibleError{Theirs: 9}}}, true},
		{errors.Join(DialError{refused}), true},
		{DialError{refused, {Err: errNoAnswer}}, false},
		{DialError{{Err: syscall.ECONNRESET}}, false},
		{io.EOF, false},
		{nil, false},
	} {
		if Refused(test.err) != test.want {
			t.Errorf("Gone(%v) is not %v", test.err, test.want)
		}
	}
}

func TestPersistStopsAtSuccessGoneOrTheDeadline(t *testing.T) {
	gone := DialError{{Err: syscall.ECONNREFUSED}}
	for _, test := range []struct {
		results []error // the context ends during the last
		want    error
	}{
		{[]error{io.EOF, io.EOF, nil}, nil},
		{[]error{io.EOF, gone, io.EOF}, syscall.ECONNREFUSED},
		{[]error{io.EOF, syscall.ECONNRESET, errNoAnswer}, syscall.ECONNRESET},
		{[]error{errNoAnswer}, errNoAnswer},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		calls := 0
		_, err := Retry(ctx, func() (net.Conn, error) {
			calls++
			if calls == len(test.results) {
				cancel()
			}
			return nil, test.results[calls-1]
		})
		cancel()
		if !errors.Is(err, test.want) {
			t.Errorf("after %v: got %v, want %v", test.results, err, test.want)
		}
	}
}
