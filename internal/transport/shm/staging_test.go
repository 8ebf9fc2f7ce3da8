package shm

import (
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

const testLimit = 30 * time.Second

// onHeap returns every rank's view of memory that the race detector watches.
func onHeap(ranks int) (views []*Segment) {
	memory := make([]byte, Size(ranks))
	for rank := range ranks {
		views = append(views, View(memory, ranks, rank, nil))
	}
	return views
}

func TestSlotIsNotFreeWhileARankMayReadIt(t *testing.T) {
	views := onHeap(3)
	writer, quick, slow := views[0].Staging(), views[1].Staging(), views[2].Staging()
	for round := range uint64(3 * transport.Slots) {
		if round >= transport.Slots {
			writer.Finish(round - 1)
			quick.Finish(round - 1)
			if reader, free := writer.Claim(round); free || reader != 2 {
				t.Fatalf("round %d: free %v, reader %d; want it held by rank 2", round, free, reader)
			}
			slow.Finish(round - transport.Slots)
		}
		if reader, free := writer.Claim(round); !free {
			t.Fatalf("round %d is held by rank %d", round, reader)
		}
		if slow.Published(0, round, 0) != nil {
			t.Fatalf("round %d shows before it is published", round)
		}
		writer.Publish(round, 0, new(wire.Signature))
		if slow.Published(0, round, 0) == nil || slow.Published(0, round, 1) != nil || slow.Published(1, round, 0) != nil {
			t.Fatalf("round %d: want rank 0's first phase to show, and nothing else", round)
		}
	}
}

func TestPassedFreesExactlyTheEarlierRoundsSlots(t *testing.T) {
	staging := onHeap(2)[0].Staging()
	staging.Passed(20)
	staging.Passed(3) // old news takes nothing back
	_, last := staging.Claim(20 + transport.Slots - 1)
	_, beyond := staging.Claim(20 + transport.Slots)
	if !last || beyond {
		t.Errorf("the slots of rounds 19 and 20 are free: %v and %v; want only the first", last, beyond)
	}
}

func TestReadersSeeEveryRoundOfAWriterThatRunsAhead(t *testing.T) {
	const rounds = 50 * transport.Slots
	deadline := time.Now().Add(testLimit)
	until := func(done func() bool) {
		for ; !done(); runtime.Gosched() {
			if time.Now().After(deadline) {
				t.Error("the staging buffer is stuck")
				runtime.Goexit()
			}
		}
	}
	var ranks sync.WaitGroup
	for rank, view := range onHeap(3) {
		staging := view.Staging()
		ranks.Go(func() {
			for round := range uint64(rounds) {
				for phase := range transport.Phases {
					value := round*transport.Phases + uint64(phase)
					inSlot := &(*[transport.SlotSize / 8]uint64)(staging.Slot(0, round))[phase*(transport.SlotSize/8-1)/(transport.Phases-1)]
					inline := &(*[transport.InlineSize / 8]uint64)(staging.Inline(0, round, phase))[transport.InlineSize/8-1]
					if rank == 0 {
						until(func() bool { _, free := staging.Claim(round); return free })
						*inSlot, *inline = value, value
						staging.Publish(round, phase, &wire.Signature{Factor: float64(value)})
					}
					until(func() bool { return staging.Published(0, round, phase) != nil })
					if signature := staging.Published(0, round, phase); *inSlot != value || *inline != value || signature.Factor != float64(value) {
						t.Errorf("rank %d read %d, %d and %v, want %d", rank, *inSlot, *inline, signature.Factor, value)
					}
				}
				staging.Finish(round)
			}
		})
	}
	ranks.Wait()
}
