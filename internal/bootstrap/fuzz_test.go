package bootstrap

import (
	"net/netip"
	"testing"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire/wiretest"
)

func FuzzMessages(f *testing.F) {
	card, notice := topo.PeerInfo{Name: "a", Addresses: []netip.AddrPort{netip.MustParseAddrPort("[::1]:7")}}, &failure.Notice{Cause: failure.Died, Absent: []int{1}}
	wiretest.Fuzz(f, &registration{SlotAmong(make([]int, 20), 0), 1, []entry{{17, card}}}, &update{Withdrawal: &withdrawal{Parent: notice}}, &answer{topo.PeerTable{card}, AbortError{Notice: notice}, "an obstacle"})
}
