package algo

import "github.com/tutti-ccl/tutti/internal/plan"

// The direct ReduceScatter mirrors the direct AllGather, and takes one hop between hosts. A block's owner is the rank that
// gets its result. On each host the block's local leader, which is the rank with the same local rank as the owner, reduces
// that host's inputs to the block and sends the owner this partial result. The owner then reduces the partial results of
// all hosts in one step.
//
// The "tree" ReduceScatter is for blocks so small that only the number of messages counts. It is a tree AllReduce of the
// whole source, of which each rank keeps its own block. It wins among many hosts, or on oversubscribed cores.

func directReduceScatterCost(b *builder) nanoseconds { return b.allPairsTime(b.bytes()) }

func directReduceScatter(b *builder) {
	blocks, largest := b.blocks(b.Src)
	b.lastStage = min(len(b.Hosts)-1, 1)
	// The scratch memory holds a partial result for each block that this rank leads, and one from each host.
	limit := min(linkChunk, plan.ScratchSize/(b.lastStage+1)/(b.mostBlocksPerLeader()+len(b.Hosts)))
	switch {
	case !b.onDevice:
	case len(b.Hosts) == 1:
		limit = b.limits.stagingChunk
	default:
		limit = min(b.limits.linkChunk, b.ringChunk(b.mostBlocksPerRank()+len(b.Hosts)))
	}
	if b.MaxLocalRanks() > 1 {
		limit = min(limit, b.limits.slot/b.Size())
	}
	b.cut(largest, limit)
	b.nonTemporal = blocks[b.rank].size >= plan.NonTemporalFrom

	b.stageBlocks(blocks)

	own := b.chunkOf(blocks[b.rank].size)
	if len(b.Hosts) == 1 {
		b.reduce(dst, nowhere, b.inputsOfBlock(blocks, b.rank), own, true)
		return
	}
	// reduceOnHost makes this host's partial result for a block, and returns its place.
	reduceOnHost := func(owner int) plan.Place {
		if !b.sharesHost() {
			return src.Plus(blocks[owner].start)
		}
		p := b.chunkOf(blocks[owner].size)
		partial := b.scratch(p)
		b.reduce(partial, nowhere, b.inputsOfBlock(blocks, owner), p, false)
		return partial
	}
	for _, owner := range others(b.rank, b.Size()) {
		if b.leadsBlock(owner) {
			partial := reduceOnHost(owner)
			b.send(owner, partial, b.chunkOf(blocks[owner].size))
		}
	}
	partial := reduceOnHost(b.rank)
	inputs := b.receiveInputs(b.leadersOf(b.localRank()), b.HostIndex(b.rank), own, partial, dst)
	b.reduce(dst, nowhere, inputs, own, true)
}

// leadsBlock reports whether this rank is its host's local leader for the block of a rank.
func (b *builder) leadsBlock(owner int) bool {
	return b.localLeader(b.host(), b.Index(owner)) == b.rank
}

// stageBlocks publishes a chunk of each block that this rank does not lead, and awaits those of its host's other ranks.
func (b *builder) stageBlocks(blocks []block) {
	b.reserveForAllBlocks()
	if !b.sharesHost() || b.plan.ZeroCopy {
		return
	}
	b.useStaging(b.Size()*b.plan.Stride, true)
	for owner, block := range blocks {
		if !b.leadsBlock(owner) {
			b.copy(b.ownSlot(0).Plus(owner*b.plan.Stride), src.Plus(block.start), b.chunkOf(block.size))
		}
	}
	b.publish(0)
	b.await(0, b.localPeers()...)
}

// inputsOfBlock lists this host's inputs to the block of a rank, which this rank leads.
func (b *builder) inputsOfBlock(blocks []block, owner int) []plan.Input {
	return b.hostInputs(src.Plus(blocks[owner].start), owner*b.plan.Stride)
}

// treeReduceScatterSuits reports whether there are more than two hosts, and the blocks are in host memory, are equal and fit in one round.
func treeReduceScatterSuits(b *builder) bool {
	if b.onDevice || b.Kind.Vector() || len(b.Hosts) <= 2 {
		return false
	}
	return b.totalBytes() <= b.largestChunk(treeReduction.adaptedTo(b).interHostChunk(b, 1))
}

func treeReduceScatterCost(b *builder) nanoseconds {
	return treeReduction.adaptedTo(b).interHostCost(b, b.totalBytes())
}

func treeReduceScatter(b *builder) {
	tree := treeReduction.adaptedTo(b)
	b.lastStage = tree.interHostStages(len(b.Hosts))
	b.setStride(b.bytes(), b.bytes())
	all := whole(b.totalBytes())
	results := b.scratch(all)
	tree.reduceByShards(b, all, results)
	b.copy(dst, results.Plus(b.rank*b.bytes()), whole(b.bytes()))
}
