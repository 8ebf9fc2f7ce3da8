package algo

import (
	"github.com/tutti-ccl/tutti/internal/operation"
)

// In AllToAll, Gather and Scatter each block has one sender and one receiver. In device memory they are one algorithm:
// a block for a rank of the same host goes through the sender's slot, and any other goes as messages.
//
// In the vector forms only the two ranks of a pair know its size, so the chunk depends on no size. The ranks of a host
// must still take the same number of ticks, and the caller tells the planner the largest block that any of them has.

// orOnDevice returns an algorithm that is pairwiseOnDevice for device memory, and onHost otherwise.
func orOnDevice(onHost func(*builder)) func(*builder) {
	return func(b *builder) {
		if b.onDevice {
			pairwiseOnDevice(b)
		} else {
			onHost(b)
		}
	}
}

func pairwiseOnDevice(b *builder) {
	outgoing, incoming := b.blocksBySide(b.Shape, b.rank)
	limit := b.limits.slot / b.MaxLocalRanks()
	if len(b.Hosts) > 1 {
		b.lastStage = 1
		limit = min(limit, b.limits.linkChunk, b.ringChunk(2*(b.Size()-1)))
	}
	if b.Kind.Vector() {
		b.setStride(max(b.largestOnHost, largestOf(outgoing), largestOf(incoming)), b.largestChunk(limit))
	} else {
		b.cut(b.bytes(), limit)
	}
	if b.sharesHost() {
		b.useStaging(b.plan.Stride, true)
	}

	b.reserve(4 * b.Size())
	var local, arrivals []int
	for _, peer := range others(b.rank, b.Size()) {
		isLocal := b.HostIndex(peer) == b.HostIndex(b.rank)
		if b.flows(b.rank, peer) {
			from, p := src.Plus(outgoing[peer].start), b.chunkOf(outgoing[peer].size)
			if isLocal {
				b.copy(b.ownSlot(0).Plus(b.Index(peer)*b.plan.Stride), from, p)
			} else {
				b.send(peer, from, p)
			}
		}
		switch {
		case !b.flows(peer, b.rank):
		case isLocal:
			local = append(local, peer)
		default:
			arrivals = append(arrivals, b.recv(peer, dst.Plus(incoming[peer].start), b.chunkOf(incoming[peer].size)))
		}
	}
	if b.flows(b.rank, b.rank) {
		b.copy(dst.Plus(incoming[b.rank].start), src.Plus(outgoing[b.rank].start), b.chunkOf(incoming[b.rank].size))
	}
	b.stage = b.lastStage
	b.wait(arrivals...)
	if !b.sharesHost() {
		return
	}

	b.stage = 0
	b.reachPhase(1)
	for _, peer := range local {
		from := b.slot(b.Index(peer), 0).Plus(b.localRank() * b.plan.Stride)
		b.copy(dst.Plus(incoming[peer].start), from, b.chunkOf(incoming[peer].size))
	}
}

// flows reports whether data goes from one rank's source to another's destination.
func (b *builder) flows(from, to int) bool {
	_, srcRole := b.Kind.Roles(from == int(b.Root))
	dstRole, _ := b.Kind.Roles(to == int(b.Root))
	return srcRole != operation.Unused && dstRole != operation.Unused
}

// blocksBySide returns, for each peer, the block of a rank's source that goes to it and the block of the rank's
// destination that comes from it. A buffer that is one block serves every peer, and one that is unused has empty blocks.
func (b *builder) blocksBySide(shape *operation.Shape, rank int) (outgoing, incoming []block) {
	dstRole, srcRole := b.Kind.Roles(rank == int(b.Root))
	own := b.bytes()
	switch {
	case b.Kind.Pairwise():
		own = shape.Own * b.Type.Size()
	case b.Kind.Vector() && dstRole == operation.Blocked:
		own = shape.Dst.Counts[rank] * b.Type.Size()
	case b.Kind.Vector():
		own = shape.Src.Counts[rank] * b.Type.Size()
	}
	blocksOf := func(role operation.Role, layout operation.Layout) []block {
		if role == operation.Blocked {
			blocks, _ := b.blocks(layout)
			return blocks
		}
		blocks := make([]block, b.Size())
		for peer := 0; peer < len(blocks) && role == operation.Whole; peer++ {
			blocks[peer].size = own
		}
		return blocks
	}
	return blocksOf(srcRole, shape.Src), blocksOf(dstRole, shape.Dst)
}

func largestOf(blocks []block) (largest int) {
	for _, block := range blocks {
		largest = max(largest, block.size)
	}
	return largest
}
