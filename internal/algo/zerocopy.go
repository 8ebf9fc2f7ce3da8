package algo

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
)

// A zero-copy plan reads the buffers of the host's other ranks in place (plan/zerocopy.go). Each host decides for itself whether
// it can, so such a plan exchanges the same messages with other hosts as the staged one does. It also adds in the same order.
//
// On a lone host, most collectives are a pull: each rank reads what it needs from the sources of the others, and nobody waits for
// anybody in between. An AllReduce pulls only if no rank overwrites its source, and if reading every source costs less than a barrier.
// Otherwise it is the sharded reduction, in which the ranks copy the results from their leaders' destinations.

const (
	// minZeroCopy is the size below which the second barrier costs more than the staging copy does.
	minZeroCopy = 8 << 10
	// minZeroCopyInPlace applies to an AllReduce that overwrites its source, which takes a third barrier.
	minZeroCopyInPlace = 64 << 10
	// minZeroCopyOversubscribed is higher, because each barrier then waits for ranks that have no core.
	minZeroCopyOversubscribed = 64 << 10
	// zeroCopyChunk keeps a leader's results in the second-level cache until they are copied, and lets a long call see its deadline.
	zeroCopyChunk = 512 << 10
)

// offer returns what this rank must offer for its call to be zero-copy, or nil if no rank of its host makes an offer for such a call.
func (b *builder) offer() *plan.Offer {
	least := minZeroCopy
	if b.RanksPerCore > 1 {
		least = minZeroCopyOversubscribed
	}
	if !b.sharesHost() || b.totalBytes() < least || b.Feedback || len(b.Hosts) > 1 && !b.Kind.Reduces() {
		return nil
	}
	_, srcRole := b.Kind.Roles(b.isRoot())
	switch {
	case b.Src.Offsets != nil, b.InPlace && b.Kind == operation.AllToAll:
		return &plan.Offer{Declines: true} // peers would not know where the blocks lie, or would read them too late
	case b.Kind == operation.AllReduce && b.InPlace && b.bytes() < minZeroCopyInPlace:
		return &plan.Offer{Declines: true}
	case b.Kind == operation.AllReduce:
		return &plan.Offer{Src: b.bytes(), Dst: b.bytes()}
	case srcRole == operation.Unused:
		// Nobody reads this destination. If the rank offered nothing, it would wait for the answers even in a call on ordinary memory.
		return &plan.Offer{Dst: b.bytes()}
	case srcRole == operation.Blocked:
		return &plan.Offer{Src: b.totalBytes()}
	case b.Kind.Vector():
		return &plan.Offer{Src: b.Dst.Counts[b.rank] * b.Type.Size()}
	}
	return &plan.Offer{Src: b.bytes()}
}

// selectZeroCopy is selectAlgorithm for a zero-copy plan.
func (p *Planner) selectZeroCopy(b *builder, anyInPlace bool) algorithm {
	c := &collectives[b.Kind]
	switch {
	case b.quantizes:
		return quantizedAlgorithm
	case len(b.Hosts) > 1:
		return c.cheapest(b, p.tuning.Algorithm)
	case b.Kind == operation.AllReduce && anyInPlace, (b.Kind == operation.AllReduce || b.Kind == operation.Reduce) && !b.gainsFromPull():
		return algorithm{name: "slices", build: slicesReduction.build}
	}
	return algorithm{name: "direct", build: pull}
}

// gainsFromPull reports whether a reduction of whole buffers is faster if each rank that wants the result reads all the sources.
func (b *builder) gainsFromPull() bool {
	if b.Size() > 2 {
		return b.onAllRanks(memoryTime((b.Size()-2)*b.bytes())) < 2*b.hostBarrierTime()
	}
	// Between two ranks as much crosses either way. A pull reads a third more, which shows only if the buffers are too large
	// for the second-level cache, and its result is not yet stored past the cache.
	return b.bytes() < zeroCopyChunk || b.bytes() >= plan.NonTemporalFrom
}

// pull has this rank read its part of each source that it needs, and reduce those parts or lay them end to end.
func pull(b *builder) {
	dstRole, _ := b.Kind.Roles(b.isRoot())
	rootDst, srcRole := b.Kind.Roles(true)

	// The blocks are those of the source if it has any, and otherwise those of the destination.
	layout := b.Dst
	if srcRole == operation.Blocked {
		layout = b.Src
	}
	blocks, largest := b.blocks(layout)
	own := src
	if srcRole == operation.Blocked {
		own = src.Plus(blocks[b.rank].start)
	}
	b.cut(largest, zeroCopyChunk)
	b.nonTemporal = blocks[b.rank].size >= plan.NonTemporalFrom || rootDst == operation.Blocked && b.totalBytes() >= plan.NonTemporalFrom

	inputs := b.hostInputs(own, 0)
	switch {
	case dstRole == operation.Unused:
	case b.Kind.Reduces():
		b.reduce(dst, nowhere, inputs, b.chunkOf(blocks[b.rank].size), true)
	case dstRole == operation.Whole:
		b.copy(dst, inputs[b.Root].Place, b.chunkOf(b.bytes()))
	default:
		for _, rank := range rotated(b.rank, b.Size()) {
			b.copy(dst.Plus(blocks[rank].start), inputs[rank].Place, b.chunkOf(blocks[rank].size))
		}
	}
}
