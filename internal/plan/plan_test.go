package plan

import "testing"

func TestASlotStrideKeepsToTheSameSlotsAfterTheFirstRound(t *testing.T) {
	for base := range uint64(3 * Slots) {
		if got := (&Plan{SlotStride: 1}).StagingRound(base, 5); got != base+5 {
			t.Errorf("from %d with a slot stride of 1, round 5 is the staging buffer's %d", base, got)
		}
		p := &Plan{SlotStride: Slots / 2}
		if got := p.StagingRound(base, 0); got != base {
			t.Errorf("from %d, the first round is the staging buffer's %d, where a rank with another call would not look", base, got)
		}
		for round := 1; round < 6; round++ {
			before, at := p.StagingRound(base, round-1), p.StagingRound(base, round)
			if at <= before || at > before+Slots/2 || at%(Slots/2) != 0 {
				t.Errorf("from %d, round %d is the staging buffer's %d, after %d", base, round, at, before)
			}
		}
	}
}
