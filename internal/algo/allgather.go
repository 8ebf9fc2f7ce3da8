package algo

import "github.com/tutti-ccl/tutti/internal/plan"

var allGathers = []algorithm{{name: "direct", cost: allGatherCost, build: allGather}, doubling}

func allGatherCost(b *builder) nanoseconds {
	total, _ := b.gathered()
	return b.oneHop(total / b.Size())
}

// allGather has each rank send its block once to every other host, where the
// rank at the same position receives and publishes it. A host takes in each
// foreign byte once, in one hop, and its ranks share that work.
func allGather(b *builder) {
	blocks, largest := b.blocks(b.Dst)
	position, most := b.carriedBlocks()
	limit := linkChunk
	if b.MaxLocalRanks() > 1 {
		limit = min(boardChunk, plan.SlotSize/most)
	}
	b.cut(largest, limit)
	b.stream = largest*b.Size() >= plan.NonTemporalFrom
	b.lastStage = min(len(b.Hosts)-1, 1)

	shared := len(b.host()) > 1
	b.expect(2*len(b.Hosts) + min(len(b.host())-1, 1)*b.Size())
	if shared {
		b.useBoard(most*b.plan.Stride, true)
	}
	final := func(rank int) plan.Place { return dst.Plus(blocks[rank].start) }
	landing := func(rank int) plan.Place {
		if !shared {
			return final(rank)
		}
		return b.slot(b.Index(rank)%len(b.host()), 0).Plus(position[rank] * b.plan.Stride)
	}

	own := b.chunkOf(blocks[b.rank].size)
	var arrivals []int
	for _, host := range others(b.HostIndex(b.rank), len(b.Hosts)) {
		b.send(b.carrier(b.Hosts[host], b.index()), src, own)
		for i := b.index(); i < len(b.Hosts[host]); i += len(b.host()) {
			rank := b.Hosts[host][i]
			arrivals = append(arrivals, b.recv(rank, landing(rank), b.chunkOf(blocks[rank].size)))
		}
	}
	if !shared {
		b.copy(final(b.rank), src, own)
	}
	b.stage = b.lastStage
	if b.wait(arrivals...); !shared {
		return
	}

	b.keepAndPublish(final(b.rank), landing(b.rank), own)
	b.await(0, others(b.index(), len(b.host()))...)
	for _, rank := range others(b.rank, b.Size()) {
		b.copy(final(rank), landing(rank), b.chunkOf(blocks[rank].size))
	}
}

// carriedBlocks deals the ranks' blocks to this host's ranks by position. It
// returns each block's place in its carrier's hand, and a bound on the size of
// any hand on any host that has a board.
func (b *builder) carriedBlocks() (position []int, most int) {
	position = make([]int, b.Size())
	hands := make([]int, len(b.host()))
	for rank := range position {
		hand := &hands[b.Index(rank)%len(hands)]
		position[rank] = *hand
		*hand++
	}
	fewest := b.MaxLocalRanks()
	for _, host := range b.Hosts {
		if len(host) > 1 {
			fewest = min(fewest, len(host))
		}
	}
	for _, host := range b.Hosts {
		most += divideUp(len(host), fewest)
	}
	return position, most
}
