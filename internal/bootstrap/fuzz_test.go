package bootstrap

import (
	"net/netip"
	"testing"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire/wiretest"
)

func FuzzMessages(f *testing.F) {
	info := topo.PeerInfo{Name: "a", Addresses: []netip.AddrPort{netip.MustParseAddrPort("[::1]:7")}}
	notice := &failure.Notice{Cause: failure.Died, Absent: []int{1}}
	wiretest.Fuzz(f,
		&registration{SlotAmong(make([]int, 20), 0), 1, []entry{{17, info}}},
		&update{Withdrawal: &withdrawal{Parent: notice}},
		&answer{topo.PeerTable{info}, AbortError{Notice: notice}, "an obstacle"})
}
