package algo

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
)

// In these collectives each byte has one sender and one receiver, so there is
// nothing to share or combine: it goes over the link between the two. Their V
// forms know only this rank's counts, so no choice may depend on a size.

func gather(b *builder) {
	if !b.isRoot() {
		b.setStride(b.ownBlock(), b.ownBlock())
		b.send(int(b.Root), src, b.chunkOf(b.plan.Stride))
		return
	}
	blocks, largest := b.blocks(b.Dst)
	b.setStride(largest, largest)
	b.expect(b.Size())
	for _, rank := range others(b.rank, b.Size()) {
		b.recv(rank, dst.Plus(blocks[rank].start), b.chunkOf(blocks[rank].size))
	}
	b.copy(dst.Plus(blocks[b.rank].start), src, b.chunkOf(blocks[b.rank].size))
}

func scatter(b *builder) {
	if !b.isRoot() {
		b.setStride(b.ownBlock(), b.ownBlock())
		b.recv(int(b.Root), dst, b.chunkOf(b.plan.Stride))
		return
	}
	blocks, largest := b.blocks(b.Src)
	b.setStride(largest, largest)
	b.expect(b.Size())
	for _, rank := range others(b.rank, b.Size()) {
		b.send(rank, src.Plus(blocks[rank].start), b.chunkOf(blocks[rank].size))
	}
	b.copy(dst, src.Plus(blocks[b.rank].start), b.chunkOf(blocks[b.rank].size))
}

func (b *builder) ownBlock() int {
	if b.Kind.Pairwise() {
		return b.Own * b.Type.Size()
	}
	return b.bytes()
}

// allToAll goes in chunks for the sake of ranks that work in place, which send from a copy.
func allToAll(b *builder) {
	if b.Kind == operation.AllToAll && len(b.Hosts) == 1 && b.Size() > 1 {
		allToAllOnBoard(b)
		return
	}
	outgoing, largestOut := b.blocks(b.Src)
	incoming, largestIn := b.blocks(b.Dst)
	b.lastStage, b.stream = 1, largestIn*b.Size() >= plan.NonTemporalFrom
	b.setStride(max(largestOut, largestIn), b.largestChunk(min(linkChunk, plan.ScratchSize/2/b.Size())))
	b.expect(2 * b.Size())
	for _, rank := range others(b.rank, b.Size()) {
		from, p := src.Plus(outgoing[rank].start), b.chunkOf(outgoing[rank].size)
		if b.InPlace {
			saved := b.scratch(p)
			b.copy(saved, from, p)
			from = saved
		}
		b.send(rank, from, p)
		b.recv(rank, dst.Plus(incoming[rank].start), b.chunkOf(incoming[rank].size))
	}
	b.copy(dst.Plus(incoming[b.rank].start), src.Plus(outgoing[b.rank].start), b.chunkOf(incoming[b.rank].size))
}

// allToAllOnBoard is for one host and equal blocks, where a round takes one flag and not a message for each pair.
func allToAllOnBoard(b *builder) {
	b.cut(b.bytes(), plan.SlotSize/b.Size())
	b.stream = b.bytes()*b.Size() >= plan.NonTemporalFrom
	b.useBoard(b.Size()*b.plan.Stride, true)
	chunk, peers := b.chunkOf(b.bytes()), others(b.rank, b.Size())
	for _, rank := range peers {
		b.copy(b.slot(b.rank, 0).Plus(rank*b.plan.Stride), src.Plus(rank*b.bytes()), chunk)
	}
	b.publish(0)
	b.copy(dst.Plus(b.rank*b.bytes()), src.Plus(b.rank*b.bytes()), chunk)
	for _, rank := range peers {
		b.await(0, rank)
		b.copy(dst.Plus(rank*b.bytes()), b.slot(rank, 0).Plus(b.rank*b.plan.Stride), chunk)
	}
}
