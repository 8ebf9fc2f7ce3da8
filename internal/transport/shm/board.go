package shm

import (
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// flag says that its owner has published one phase of a round.
type flag struct {
	round  atomic.Uint64 // one more than the round; written last
	stamp  wire.Signature
	inline [transport.InlineSize]byte // a tiny slot, which comes with the flag's own line
}

var _ [line]byte = [unsafe.Sizeof(flag{})]byte{}

// slotSkew keeps the starts of slots out of each other's cache sets.
const slotSkew = 9 * line

// boardRegion is written by its owner alone, and read by every rank of the host.
type boardRegion struct {
	finished atomic.Uint64 // rounds whose slots, anyone's, the owner reads no more
	_        [line - 8]byte
	flags    [transport.Slots][transport.Phases]flag
	slots    [transport.Slots][transport.SlotSize + slotSkew]byte
}

// Staging implements transport.Board.
type Staging struct {
	self    int
	regions []*region
	bells   []Doorbell
	free    uint64 // rounds below this one are known to have a free slot
}

// Staging returns this rank's handle on the board. There must be only one.
func (s *Segment) Staging() *Staging {
	return &Staging{self: s.self, regions: s.regions, bells: s.bells, free: transport.Slots}
}

// Claim implements transport.Board.
func (b *Staging) Claim(round uint64) (reader int, free bool) {
	if round < b.free {
		return 0, true
	}
	least := round
	for rank, r := range b.regions {
		finished := r.board.finished.Load()
		if finished+transport.Slots <= round {
			return rank, false
		}
		least = min(least, finished)
	}
	b.free = least + transport.Slots
	return 0, true
}

// Slot implements transport.Board.
func (b *Staging) Slot(rank int, round uint64) unsafe.Pointer {
	return unsafe.Pointer(&b.regions[rank].board.slots[round%transport.Slots])
}

// Inline implements transport.Board.
func (b *Staging) Inline(rank int, round uint64, phase int) unsafe.Pointer {
	return unsafe.Pointer(&b.regions[rank].board.flags[round%transport.Slots][phase].inline)
}

// Publish implements transport.Board.
func (b *Staging) Publish(round uint64, phase int, stamp *wire.Signature) {
	f := &b.regions[b.self].board.flags[round%transport.Slots][phase]
	f.stamp = *stamp
	f.round.Store(round + 1)
	b.ringAll()
}

// Published implements transport.Board.
func (b *Staging) Published(rank int, round uint64, phase int) *wire.Signature {
	if f := &b.regions[rank].board.flags[round%transport.Slots][phase]; f.round.Load() == round+1 {
		return &f.stamp
	}
	return nil
}

// Finish implements transport.Board.
func (b *Staging) Finish(round uint64) {
	b.regions[b.self].board.finished.Store(round + 1)
	b.ringAll()
}

// Passed implements transport.Board.
func (b *Staging) Passed(round uint64) { b.free = max(b.free, round+transport.Slots) }

func (b *Staging) ringAll() {
	for rank := range b.bells {
		b.bells[rank].ringFrom(b.self)
	}
}
