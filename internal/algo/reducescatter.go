package algo

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
)

var reduceScatters = []algorithm{
	{name: "direct", cost: func(b *builder) nanoseconds { return b.oneHop(b.bytes()) }, build: reduceScatter},
	{name: "tree", suits: fitsOneRound, cost: reduceAllCost, build: reduceAll},
}

// reduceScatter mirrors allGather. On each host, the rank at the same position
// as a block's owner reduces the host's inputs to that block and sends the
// owner the result. The owner then reduces what all hosts sent, in one step.
func reduceScatter(b *builder) {
	blocks, largest := b.blocks(b.Src)
	_, most := b.carriedBlocks()
	b.lastStage = min(len(b.Hosts)-1, 1)
	limit := min(linkChunk, plan.ScratchSize/(b.lastStage+1)/(most+len(b.Hosts)))
	if b.MaxLocalRanks() > 1 {
		limit = min(limit, plan.SlotSize/b.Size())
	}
	b.cut(largest, limit)
	b.stream = blocks[b.rank].size >= plan.NonTemporalFrom

	shared := len(b.host()) > 1
	carries := func(rank int) bool { return b.carrier(b.host(), b.Index(rank)) == b.rank }
	input := func(rank int) plan.Place { return src.Plus(blocks[rank].start) }
	b.expect(2*len(b.Hosts) + min(len(b.host())-1, 1)*b.Size())
	if shared {
		b.useBoard(b.Size()*b.plan.Stride, true)
		for rank := range blocks {
			if !carries(rank) {
				b.copy(b.slot(b.index(), 0).Plus(rank*b.plan.Stride), input(rank), b.chunkOf(blocks[rank].size))
			}
		}
		b.publish(0)
		b.await(0, others(b.index(), len(b.host()))...)
	}

	own := b.chunkOf(blocks[b.rank].size)
	if len(b.Hosts) == 1 {
		b.reduce(dst, plan.Place{}, b.hostInputs(input(b.rank), b.rank*b.plan.Stride), own, true)
		return
	}
	hostPart := func(rank int) plan.Place {
		if !shared {
			return input(rank)
		}
		p := b.chunkOf(blocks[rank].size)
		partial := b.scratch(p)
		b.reduce(partial, plan.Place{}, b.hostInputs(input(rank), rank*b.plan.Stride), p, false)
		return partial
	}
	for _, rank := range others(b.rank, b.Size()) {
		if carries(rank) {
			b.send(rank, hostPart(rank), b.chunkOf(blocks[rank].size))
		}
	}
	members := make([]member, len(b.Hosts))
	for i, host := range b.Hosts {
		members[i] = hostMember(b.carrier(host, b.index()), host)
	}
	b.reduce(dst, plan.Place{}, b.collect(members, b.HostIndex(b.rank), own, hostPart(b.rank), dst), own, true)
}

// reduceAll is for blocks so small that only messages count. Every rank gets all the results from a tree, and keeps its own.
func reduceAll(b *builder) {
	all := whole(b.bytes() * b.Size())
	r := tree.fitted(b)
	r.into, b.lastStage = b.scratch(all), r.stagesAcross(len(b.Hosts))
	b.setStride(b.bytes(), b.bytes())
	r.buildLanes(b, all)
	b.copy(dst, r.into.Plus(b.rank*b.bytes()), whole(b.bytes()))
}

func fitsOneRound(b *builder) bool {
	return b.Kind == operation.ReduceScatter && len(b.Hosts) > 2 && b.bytes()*b.Size() <= b.largestChunk(tree.fitted(b).chunkAcross(b, 1))
}

func reduceAllCost(b *builder) nanoseconds { return tree.fitted(b).costAcross(b, b.bytes()*b.Size()) }
