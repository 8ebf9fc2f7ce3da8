// Package shm is how the ranks of one host reach each other: one shared
// segment, in which each rank has a region of fixed size.
//
// A region holds the rank's bell, its part of the board that collectives use,
// and a ring to each other rank for messages. Every word but the bell's has one
// writer, and no lock is ever held, so a rank that dies or stops can leave the
// others waiting but cannot corrupt them. Ranks only ever write their own buffers.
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
	pairRing   = 1 << 20 // with room for either end to fall behind for a while
)

// NoticeSize is the room in each region for what a rank has to say about its GPU.
const NoticeSize = 8 << 10

// region is the start of one rank's part of a segment. Its rings follow it.
type region struct {
	bell    bellWord
	board   boardRegion
	notices [NoticeSize / 8]uint64
}

const regionHead = (int(unsafe.Sizeof(region{})) + 4095) &^ 4095

// Segment is one rank's view of its host's memory. Ranks are numbered from 0
// within the host.
type Segment struct {
	memory  []byte
	mapped  bool
	self    int
	regions []*region
	bells   []Doorbell
	events  []sys.Event
}

func ringSize(ranks int) int {
	return min(max(1<<(bits.Len(uint(ringBudget/ranks))-1), minRing), maxRing)
}

func sizeWith(ranks, ring int) int { return ranks * (regionHead + ranks*(line+ring)) }

// Size returns the number of bytes in a segment for that many ranks.
func Size(ranks int) int { return sizeWith(ranks, ringSize(ranks)) }

// View lays a segment over zeroed memory of the right Size. If ranks will also
// wait for sockets, there must be an event for each, which the segment takes over.
func View(memory []byte, ranks, self int, events []sys.Event) *Segment {
	s := &Segment{memory: memory, self: self, events: events, regions: make([]*region, ranks), bells: make([]Doorbell, ranks)}
	for rank := range ranks {
		s.regions[rank] = (*region)(unsafe.Pointer(&memory[rank*(len(memory)/ranks)]))
		s.bells[rank] = Doorbell{word: &s.regions[rank].bell.Uint32, event: noEvent}
		if events != nil {
			s.bells[rank].event = events[rank]
		}
	}
	return s
}

// Doorbell returns this rank's bell.
func (s *Segment) Doorbell() *Doorbell { return &s.bells[s.self] }

// Notices returns that room of a rank's.
func (s *Segment) Notices(rank int) unsafe.Pointer { return unsafe.Pointer(&s.regions[rank].notices) }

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
