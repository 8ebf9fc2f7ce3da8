package bootstrap

import (
	"errors"
	"io"
	"math/bits"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire"
)

func TestEveryHubHearsFromLogarithmicallyManyRanks(t *testing.T) {
	for _, size := range []int{1, 2, 16, 17, 18, 33, 256, 257, 258, 273, 4097, topo.MaxRanks} {
		members := topo.AllRanks(size)
		direct, through := make(map[int]int), make(map[int]int)
		levels := (bits.Len(uint(size-1)) + 3) / 4
		for rank := range size {
			seat := SlotAmong(members, rank)
			if direct[seat.Hub]++; seat.Hub == rank && rank > 0 {
				direct[seat.Above[0]]++ // its relay
			}
			for _, hub := range append(seat.Above, seat.Hub) {
				through[hub]++
			}
			if len(seat.Above) >= max(levels, 1) {
				t.Fatalf("rank %d of %d goes through %v", rank, size, seat.Above)
			}
		}
		for hub, count := range direct {
			if count != comers(hub, size) || through[hub] != span(hub, size) || count > 1+(fanIn-1)*levels {
				t.Fatalf("hub %d of %d expects %d connections for %d ranks, and gets %d for %d", hub, size, comers(hub, size), span(hub, size), count, through[hub])
			}
		}
	}
}

func TestASilentHubIsBlamedAndLearnsOfItOnWaking(t *testing.T) {
	card := topo.PeerInfo{Addresses: []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:1")}, Silence: 20 * time.Millisecond}
	blamesHub := func(err error) {
		t.Helper()
		if refusal, ok := errors.AsType[*AbortError](err); !ok || refusal.Cause != failure.Silent || refusal.Rank != 0 {
			t.Fatalf("got %#v", err)
		}
	}
	early, asleep := net.Pipe()
	unread := make(chan []byte)
	go func() {
		said, _ := io.ReadAll(asleep)
		unread <- said
	}()
	_, err := Register(t.Context(), early, SlotAmong([]int{0, 1, 2}, 1), card, waitFor(card.Silence))
	blamesHub(err)

	var nursery ChildRendezvous
	defer nursery.Close()
	serve := func() net.Conn {
		own, hubs := net.Pipe()
		go nursery.Serve(hubs, wire.Hello{})
		return own
	}
	replay := serve()
	defer replay.Close()
	go func() { _, _ = io.Copy(io.Discard, replay) }()
	if _, err := replay.Write(<-unread); err != nil {
		t.Fatal(err)
	}
	card.Silence = time.Minute
	_, err = Register(t.Context(), serve(), SlotAmong([]int{0, 1, 2}, 2), card, waitFor(card.Silence))
	blamesHub(err)
}
