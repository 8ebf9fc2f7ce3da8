package shm

import (
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// flag says that its owner has published one phase of a round.
type flag struct {
	round     atomic.Uint64 // one more than the round; written last
	signature wire.Signature
	inline    [transport.InlineSize]byte // a tiny payload, which reaches a reader in the flag's own cache line
}

// A flag fills exactly one line.
var _ [line]byte = [unsafe.Sizeof(flag{})]byte{}

// slotSkew keeps the starts of slots out of each other's cache sets.
const slotSkew = 9 * line

// stagingRegion is written by its owner alone, and read by every rank of the host.
type stagingRegion struct {
	finished atomic.Uint64 // the owner reads no slot, its own or another's, of a round below this
	_        [line - 8]byte
	flags    [transport.Slots][transport.Phases]flag
	slots    [transport.Slots][transport.SlotSize + slotSkew]byte
}

// Staging implements transport.Staging. Round r uses slot r modulo transport.Slots in each rank's region.
type Staging struct {
	self      int
	regions   []*region
	doorbells []Doorbell
	free      uint64 // rounds below this one are known to have a free slot
}

// Staging returns this rank's handle on the staging buffer. There must be only one.
func (s *Segment) Staging() *Staging {
	return &Staging{self: s.self, regions: s.regions, doorbells: s.doorbells, free: transport.Slots}
}

// OwnSlots returns the memory of this rank's slots in the staging buffer.
func (s *Segment) OwnSlots() []byte {
	slots := &s.regions[s.self].staging.slots
	return unsafe.Slice(&slots[0][0], unsafe.Sizeof(*slots))
}

// Claim implements transport.Staging.
func (b *Staging) Claim(round uint64) (reader int, free bool) {
	if round < b.free {
		return 0, true
	}
	least := round
	for rank, r := range b.regions {
		finished := r.staging.finished.Load()
		if finished+transport.Slots <= round {
			return rank, false
		}
		least = min(least, finished)
	}
	b.free = least + transport.Slots
	return 0, true
}

// Slot implements transport.Staging.
func (b *Staging) Slot(rank int, round uint64) unsafe.Pointer {
	return unsafe.Pointer(&b.regions[rank].staging.slots[round%transport.Slots])
}

// Inline implements transport.Staging.
func (b *Staging) Inline(rank int, round uint64, phase int) unsafe.Pointer {
	return unsafe.Pointer(&b.regions[rank].staging.flags[round%transport.Slots][phase].inline)
}

// Publish implements transport.Staging.
func (b *Staging) Publish(round uint64, phase int, signature *wire.Signature) {
	f := &b.regions[b.self].staging.flags[round%transport.Slots][phase]
	f.signature = *signature
	f.round.Store(round + 1)
	ringAll(b.doorbells, b.self)
}

// Published implements transport.Staging.
func (b *Staging) Published(rank int, round uint64, phase int) *wire.Signature {
	if f := &b.regions[rank].staging.flags[round%transport.Slots][phase]; f.round.Load() == round+1 {
		return &f.signature
	}
	return nil
}

// Finish implements transport.Staging.
func (b *Staging) Finish(round uint64) {
	b.regions[b.self].staging.finished.Store(round + 1)
	ringAll(b.doorbells, b.self)
}

// Passed implements transport.Staging.
func (b *Staging) Passed(round uint64) { b.free = max(b.free, round+transport.Slots) }
