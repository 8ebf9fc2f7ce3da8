package transport

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// The dimensions of a host's staging buffer, which plans count on.
const (
	Slots      = 8         // rounds that can be staged at once, so that a root can run ahead of the other ranks
	SlotSize   = 256 << 10 // bytes that a rank can publish in a round
	Phases     = 2         // times that a rank can publish in a round
	InlineSize = 80        // bytes that share the cache line of a phase's flag
)

// Staging is a host's shared staging buffer, in which a rank puts data once for
// all the others to read. The ranks go through the same numbered rounds. In each, a rank may fill
// its slot and publish it, and may read any slot that has been published. Ranks
// are numbered within the host.
type Staging interface {
	// Claim reports whether this rank's slot for round is free, or else a rank that may still read it.
	Claim(round uint64) (reader int, free bool)

	// Slot returns the start of a rank's slot for round.
	Slot(rank int, round uint64) unsafe.Pointer

	// Inline returns the InlineSize bytes that share a cache line with a rank's flag for a phase.
	Inline(rank int, round uint64, phase int) unsafe.Pointer

	// Publish tells the host that this rank's slot holds what a phase of round needs.
	Publish(round uint64, phase int, signature *wire.Signature)

	// Published returns the call signature with which a rank published a phase of round, or nil if it has not.
	Published(rank int, round uint64, phase int) *wire.Signature

	// Finish says that this rank has done with round and all before it.
	Finish(round uint64)

	// Passed says that every rank is known to have finished all before round, which spares Claim a look at their counters.
	Passed(round uint64)
}
