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

func TestEveryTreeNodeHearsFromLogarithmicallyManyRanks(t *testing.T) {
	for _, size := range []int{1, 2, 16, 17, 18, 33, 256, 257, 258, 273, 4097, topo.MaxRanks} {
		members := topo.AllRanks(size)
		direct, through := make(map[int]int), make(map[int]int)
		levels := (bits.Len(uint(size-1)) + 3) / 4
		for rank := range size {
			slot := SlotAmong(members, rank)
			direct[slot.Node]++
			if slot.Node == rank && rank > 0 {
				direct[slot.Ancestors[0]]++ // its relay
			}
			for _, node := range append(slot.Ancestors, slot.Node) {
				through[node]++
			}
			if len(slot.Ancestors) >= max(levels, 1) {
				t.Fatalf("rank %d of %d goes through %v", rank, size, slot.Ancestors)
			}
		}
		for node, count := range direct {
			if count != connectionsAt(node, size) || through[node] != subtreeSize(node, size) || count > 1+(fanIn-1)*levels {
				t.Fatalf("node %d of %d expects %d connections for %d ranks, and gets %d for %d", node, size, connectionsAt(node, size), subtreeSize(node, size), count, through[node])
			}
		}
	}
}

func TestASilentTreeNodeIsBlamedAndLearnsOfItOnWaking(t *testing.T) {
	self := topo.PeerInfo{Addresses: []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:1")}, Silence: 20 * time.Millisecond}
	blamesNode := func(err error) {
		t.Helper()
		if abort, ok := errors.AsType[*AbortError](err); !ok || abort.Cause != failure.Silent || abort.Rank != 0 {
			t.Fatalf("got %#v", err)
		}
	}
	early, asleep := net.Pipe()
	unread := make(chan []byte)
	go func() {
		said, _ := io.ReadAll(asleep)
		unread <- said
	}()
	_, err := Register(t.Context(), early, SlotAmong([]int{0, 1, 2}, 1), self, quietWait(self.Silence))
	blamesNode(err)

	var rendezvous ChildRendezvous
	defer rendezvous.Close()
	serve := func() net.Conn {
		own, served := net.Pipe()
		go rendezvous.Serve(served, wire.Hello{})
		return own
	}
	replay := serve()
	defer replay.Close()
	go func() { _, _ = io.Copy(io.Discard, replay) }()
	if _, err := replay.Write(<-unread); err != nil {
		t.Fatal(err)
	}
	self.Silence = time.Minute
	_, err = Register(t.Context(), serve(), SlotAmong([]int{0, 1, 2}, 2), self, quietWait(self.Silence))
	blamesNode(err)
}
