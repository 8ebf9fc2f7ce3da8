package algo

import "github.com/tutti-ccl/tutti/internal/plan"

// AllToAll is a pairwise exchange: each block goes over the link between its sender and its receiver. In the vector form
// only those two know its size, so neither the choice of algorithm nor the chunk may depend on a size.
//
// If the ranks are on a lone host and the blocks are equal, the blocks go through the staging buffer instead. A round then
// takes one flag for each rank, and not a message for each pair.

func allToAll(b *builder) {
	if !b.Kind.Vector() && len(b.Hosts) == 1 && b.Size() > 1 {
		stagedAllToAll(b)
	} else {
		pairwiseAllToAll(b)
	}
}

// pairwiseAllToAll goes in chunks because a rank that works in place sends from a copy, which must fit in scratch memory.
func pairwiseAllToAll(b *builder) {
	outgoing, largestOut := b.blocks(b.Src)
	incoming, largestIn := b.blocks(b.Dst)
	b.lastStage = 1
	b.nonTemporal = largestIn*b.Size() >= plan.NonTemporalFrom
	b.setStride(max(largestOut, largestIn), b.largestChunk(min(linkChunk, plan.ScratchSize/b.depth()/b.Size())))
	b.reserve(2 * b.Size())
	for _, rank := range others(b.rank, b.Size()) {
		from := src.Plus(outgoing[rank].start)
		p := b.chunkOf(outgoing[rank].size)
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

// stagedAllToAll has each rank publish a chunk of every block, and copy its own from each other rank's slot.
func stagedAllToAll(b *builder) {
	b.cut(b.bytes(), plan.SlotSize/b.Size())
	b.nonTemporal = b.totalBytes() >= plan.NonTemporalFrom
	b.useStaging(b.Size()*b.plan.Stride, true)
	chunk := b.chunkOf(b.bytes())
	peers := others(b.rank, b.Size())
	for _, rank := range peers {
		b.copy(b.ownSlot(0).Plus(rank*b.plan.Stride), src.Plus(rank*b.bytes()), chunk)
	}
	b.publish(0)
	b.copy(dst.Plus(b.rank*b.bytes()), src.Plus(b.rank*b.bytes()), chunk)
	for _, rank := range peers {
		b.await(0, rank)
		b.copy(dst.Plus(rank*b.bytes()), b.slot(rank, 0).Plus(b.rank*b.plan.Stride), chunk)
	}
}
