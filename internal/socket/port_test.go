package socket

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/wire"
)

func TestRanksShareAPortUntilTheLastCloses(t *testing.T) {
	first, err := Open([]netip.Addr{loopback}, Range{})
	check(t, err)
	second, err := Open([]netip.Addr{loopback}, Range{})
	check(t, err)
	at, other := netip.AddrPortFrom(loopback, first.Number()), target
	other.Route.Rank, other.Secret = 1, wire.Key{7}.Secret()
	first.Handle(target.Route, target.Secret, saying("first"))
	second.Handle(other.Route, other.Secret, saying("second"))
	expectAnswer(t, target, "first", at)

	first.Unhandle(target.Route)
	first.Close()
	expectAnswer(t, other, "second", at)
	if _, err := Dial(within(t, patience), []netip.AddrPort{at}, target); !Refused(err) {
		t.Errorf("a closed route gave %v, want it gone", err)
	}
	second.Close()
	if _, err := second.listeners[0].Accept(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("after the last Close, Accept gave %v", err)
	}
}

func TestRangeSkipsTakenPortsAndSaysWhenNoneIsFree(t *testing.T) {
	taken := silent(t).Port()
	if _, err := Open([]netip.Addr{loopback}, Range{taken, taken}); !errors.Is(err, syscall.EADDRINUSE) || !strings.Contains(err.Error(), "no free port") {
		t.Errorf("a full range gave %v", err)
	}
	last := uint16(min(int(taken)+200, 65535))
	p, err := Open([]netip.Addr{loopback}, Range{taken, last})
	check(t, err)
	defer p.Close()
	if p.Number() <= taken || p.Number() > last {
		t.Errorf("got port %d, want one above %d and up to %d", p.Number(), taken, last)
	}
}

// Two interfaces may have the same address.
func TestPortHasOneNumberOnAllAddressesEvenRepeatedOnes(t *testing.T) {
	addresses := []netip.Addr{loopback, loopback.Next(), loopback}
	p, err := Open(addresses, Range{})
	check(t, err)
	defer p.Close()
	p.Handle(target.Route, target.Secret, saying("member"))
	for _, address := range addresses {
		expectAnswer(t, target, "member", netip.AddrPortFrom(address, p.Number()))
	}
}

func TestUnauthenticatedConnectionsAreDroppedAndKeepNoMemberOut(t *testing.T) {
	at := serving(t, target.Secret, "member")
	var idle []net.Conn
	for range maxPending + 1 {
		conn, err := net.Dial("tcp", at.String())
		check(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		idle = append(idle, conn)
	}
	expectAnswer(t, target, "member", at)
	check(t, idle[0].SetDeadline(time.Now().Add(handshakeLimit/2)))
	if _, err := io.ReadAll(idle[0]); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Error("the oldest unauthenticated connection is still open")
	}
}

func TestOrderTriesTheLikeliestAddressFirst(t *testing.T) {
	parse := func(list string) (addresses []netip.AddrPort) {
		for text := range strings.FieldsSeq(list) {
			addresses = append(addresses, netip.AddrPortFrom(netip.MustParseAddr(text), 1))
		}
		return addresses
	}
	const peer = "172.17.0.1 127.0.0.1 2001:db8::2 10.0.0.2" // the first is a bridge that this host has too
	for _, test := range []struct {
		reached string
		near    bool
		want    string
	}{
		{"10.0.0.9", false, "2001:db8::2 10.0.0.2 172.17.0.1 127.0.0.1"},
		{"10.0.0.2", false, "10.0.0.2 2001:db8::2 172.17.0.1 127.0.0.1"},
		{"172.17.0.1", false, "2001:db8::2 10.0.0.2 172.17.0.1 127.0.0.1"},
		{"10.0.0.2", true, "127.0.0.1 172.17.0.1 2001:db8::2 10.0.0.2"},
	} {
		v := Locality{Own: []netip.Addr{netip.MustParseAddr("172.17.0.1")}, Reached: netip.MustParseAddr(test.reached)}
		given := parse(peer)
		if got := v.Order(given, test.near); !slices.Equal(got, parse(test.want)) || !slices.Equal(given, parse(peer)) {
			t.Errorf("%+v: got %v, and the argument is now %v", test, got, given)
		}
	}
}

func TestLocalAddressesKeepToTheNamedInterfaces(t *testing.T) {
	if got, err := LocalAddresses([]string{"absent0", "lo"}); err != nil || !slices.Contains(got, loopback) {
		t.Errorf("lo has %v, %v", got, err)
	}
	if _, err := LocalAddresses([]string{"absent0"}); err == nil || !strings.Contains(err.Error(), "absent0") || !strings.Contains(err.Error(), "lo") {
		t.Errorf("got %v, want the interface asked for and those that are up", err)
	}
}
