package control

import (
	"net/netip"
	"testing"

	"github.com/tutti-ccl/tutti/internal/call"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/wire/wiretest"
)

func FuzzMessages(f *testing.F) {
	card, notice := Card{Name: "a", Addresses: []netip.AddrPort{netip.MustParseAddrPort("[::1]:7")}}, &failure.Notice{Cause: failure.Died, Absent: []int{1}}
	wiretest.Fuzz(f, &registration{SeatAmong(make([]int, 20), 0), 1, []entry{{17, card}}}, &update{Withdrawal: &withdrawal{Parent: notice}}, &answer{Roster{card}, Refusal{Notice: notice}, "an obstacle"},
		&heartbeat{State: &state{Failure: notice}, Calls: make([]call.Record, 2)})
}
