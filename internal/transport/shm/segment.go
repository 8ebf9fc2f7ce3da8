package shm

import (
	"math/bits"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/sys"
)

const (
	// line keeps words with different writers apart. Processors fetch 64-byte lines in pairs.
	line = 128

	ringBudget = 1 << 20 // for all the rings out of one rank
	minRing    = 1 << 10
	maxRing    = 256 << 10
	pairRing   = 1 << 20 // for CreatePair, with room for either end to fall behind for a while
)

// GPUStateSize is the room in each region for the state that a rank shares about its GPU.
// A rank that has no GPU never touches it, and so it takes no memory.
const GPUStateSize = 100 << 10

// region is the start of one rank's part of a segment. Its rings follow it.
type region struct {
	doorbell doorbellWord
	offer    offerRegion
	staging  stagingRegion
	gpuState [GPUStateSize / 8]uint64
}

// regionHead is where a region's rings begin, on a page of their own.
const regionHead = (int(unsafe.Sizeof(region{})) + 4095) &^ 4095

// Segment is one rank's view of its host's memory. Ranks are numbered from 0
// within the host.
type Segment struct {
	memory    []byte
	mapped    bool // and not on the heap, as in tests
	self      int
	regions   []*region
	doorbells []Doorbell
	events    []sys.Event
}

// ringSize returns the largest power of two that keeps the rings of one rank within their budget.
func ringSize(ranks int) int {
	return min(max(1<<(bits.Len(uint(ringBudget/ranks))-1), minRing), maxRing)
}

func sizeWith(ranks, ring int) int { return ranks * (regionHead + ranks*(line+ring)) }

// Size returns the number of bytes in a segment for that many ranks.
func Size(ranks int) int { return sizeWith(ranks, ringSize(ranks)) }

// View returns one rank's view of a segment in zeroed memory of the right Size.
// If ranks will also wait for sockets, there must be an event for each, which the segment takes over.
func View(memory []byte, ranks, self int, events []sys.Event) *Segment {
	s := &Segment{
		memory: memory, self: self, events: events,
		regions: make([]*region, ranks), doorbells: make([]Doorbell, ranks),
	}
	for rank := range ranks {
		s.regions[rank] = (*region)(unsafe.Pointer(&memory[rank*(len(memory)/ranks)]))
		s.doorbells[rank] = Doorbell{word: &s.regions[rank].doorbell.Uint32, event: noEvent}
		if events != nil {
			s.doorbells[rank].event = events[rank]
		}
	}
	return s
}

// Doorbell returns this rank's doorbell.
func (s *Segment) Doorbell() *Doorbell { return &s.doorbells[s.self] }

// GPUState returns the GPUStateSize bytes that a rank writes about its GPU.
func (s *Segment) GPUState(rank int) unsafe.Pointer { return unsafe.Pointer(&s.regions[rank].gpuState) }

// Close releases the segment. Nothing that came from it may be used afterwards.
func (s *Segment) Close() {
	if s.mapped {
		_ = unix.Munmap(s.memory)
	}
	closeEvents(s.events)
	*s = Segment{}
}

func closeEvents(events []sys.Event) {
	for _, event := range events {
		event.Close()
	}
}
