package algo

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/quant"
)

// A quantised reduction rounds what crosses hosts to blocks of 8 or 4 bits (package quant). Within a host it is the sharded
// AllReduce or the direct ReduceScatter. Between hosts it has one level, so that no value is rounded more than twice.
//
// A local leader sums its host's inputs and packs that sum, in a part for each host. The leader on that host is the part's
// owner. In a ReduceScatter the owner sums what it gets into its destination. In an AllReduce it packs that sum again and sends
// it to all the others, and every host unpacks the same blocks. An owner packs its own host's part too, although that never
// travels. So the result depends only on the inputs and the layout of ranks on hosts, and not on the chunks or on the memory.
//
// With error feedback, a leader leaves what each of its roundings lost in its own source, and the rest of each source is cleared.

// quantizedAlgorithm is the only algorithm for a call that is quantised.
var quantizedAlgorithm = algorithm{name: "quantized", build: func(b *builder) {
	b.plan.Bits, b.plan.ElementSize = b.Bits, b.Type.Size()
	if b.Kind == operation.AllReduce {
		quantizedAllReduce(b)
	} else {
		quantizedReduceScatter(b)
	}
}}

// packedAlignment lets a GPU move codes in whole vectors.
const packedAlignment = 16

// packedScratch allocates private memory for the blocks of a piece.
func (b *builder) packedScratch(p piece) plan.Place {
	place := plan.Place{Space: plan.Scratch, Packed: true, Offset: roundUp(b.plan.Scratch, packedAlignment)}
	b.plan.Scratch = place.Offset + b.plan.Span(&place, p.Width)
	return place
}

// blocksInScratch returns the number of blocks that each round in progress can keep in the scratch space, if each is alone in its piece.
func (b *builder) blocksInScratch() int {
	return (b.limits.scratch/b.depth() - cacheLine) / roundUp(b.Bits.Size(quant.Block), packedAlignment)
}

// blockBytes returns the size of the elements that make one block of the format.
func (b *builder) blockBytes() int { return quant.Block * b.Type.Size() }

// pack sums inputs and returns where it has packed the sum. With error feedback, what the rounding loses goes to residual.
func (b *builder) pack(inputs []plan.Input, residual plan.Place, p piece) plan.Place {
	step := plan.Step{Action: plan.Pack, To: b.packedScratch(p), Inputs: inputs, Extent: p.Extent}
	if b.Feedback {
		step.Residual = residual
	}
	if p.Width > 0 {
		b.add(step)
	}
	return step.To
}

// unpack sums packed inputs into the destination at to, and into alsoTo unless that is nowhere.
func (b *builder) unpack(to, alsoTo plan.Place, inputs []plan.Input, p piece) {
	if p.Width > 0 {
		b.add(plan.Step{Action: plan.Unpack, To: to, AlsoTo: alsoTo, Inputs: inputs, Extent: p.Extent, NonTemporal: b.nonTemporal})
	}
}

// receivePacked is receiveInto for the packed blocks of the other hosts.
func (b *builder) receivePacked(leaders []participant, own plan.Place, p piece) []plan.Input {
	inputs := b.receiveInto(leaders, b.HostIndex(b.rank), p, own, func() plan.Place { return b.packedScratch(p) })
	for i := range inputs {
		inputs[i].Origin = plan.Partial // packing has applied any factor, even for a host of one rank
	}
	return inputs
}

func quantizedAllReduce(b *builder) {
	b.lastStage = 2
	// For each shard that it leads, a rank holds the parts that it sends, the inputs of its own part, and the results. Rounding its
	// own part up may add a block for each host.
	shards := b.MaxLocalRanks()
	blocksInShard := (b.blocksInScratch()/b.mostLed(shards) - len(b.Hosts)) / 3
	limit := max(blocksInShard*shards, 1) * b.blockBytes()
	if shards > 1 {
		limit = min(limit, b.limits.slot)
	}
	b.cut(b.bytes(), limit)
	b.nonTemporal = b.bytes() >= plan.NonTemporalFrom
	chunk := b.chunkOf(b.bytes())

	slicesReduction.reduceByShards(b, chunk, dst)
	for shard := range shards {
		if b.Feedback && b.localLeader(b.host(), shard) != b.rank {
			p := b.part(chunk, shard, shards)
			b.clear(src.Plus(p.start), p)
		}
	}
}

// leadQuantizedShard is leadShard for a quantised AllReduce.
func (b *builder) leadQuantizedShard(shard int, p piece) {
	leaders, self := b.leadersOf(shard), b.HostIndex(b.rank)
	packed := make([]plan.Place, len(leaders)) // each host's part: first this host's sum, and then the result
	for _, host := range append(others(self, len(leaders)), self) {
		part := b.part(p, host, len(leaders))
		own := src.Plus(part.start)
		packed[host] = b.pack(b.hostInputs(own, part.start), own, part)
		if host != self {
			b.send(leaders[host].rank, packed[host], part)
		}
	}

	owned := b.part(p, self, len(leaders))
	packed[self] = b.pack(b.receivePacked(leaders, packed[self], owned), src.Plus(owned.start), owned)
	var arrivals []int
	for _, host := range others(self, len(leaders)) {
		part := b.part(p, host, len(leaders))
		b.send(leaders[host].rank, packed[self], owned)
		packed[host] = b.packedScratch(part)
		arrivals = append(arrivals, b.recv(leaders[host].rank, packed[host], part))
	}

	b.stage++
	b.wait(arrivals...)
	for host := range leaders {
		part := b.part(p, host, len(leaders))
		published := nowhere
		if b.sharesHost() && !b.readsResultsInPlace() {
			published = b.ownSlot(1).Plus(part.start)
		}
		b.unpack(dst.Plus(part.start), published, []plan.Input{{Place: packed[host], Ranks: b.Size(), Origin: plan.Partial}}, part)
	}
}

func quantizedReduceScatter(b *builder) {
	blocks, largest := b.blocks(b.Src)
	b.lastStage = 1
	// The scratch memory holds this host's part of each block that the rank leads, and a part from each host.
	limit := b.blocksInScratch() / (b.mostBlocksPerRank() + len(b.Hosts)) * b.blockBytes()
	if b.MaxLocalRanks() > 1 {
		limit = min(limit, b.limits.slot/b.Size())
	}
	b.cut(largest, limit)
	b.nonTemporal = blocks[b.rank].size >= plan.NonTemporalFrom
	b.stageBlocks(blocks)

	packBlock := func(owner int) plan.Place {
		return b.pack(b.inputsOfBlock(blocks, owner), src.Plus(blocks[owner].start), b.chunkOf(blocks[owner].size))
	}
	for _, owner := range others(b.rank, b.Size()) {
		if b.leadsBlock(owner) {
			b.send(owner, packBlock(owner), b.chunkOf(blocks[owner].size))
		}
	}
	own := b.chunkOf(blocks[b.rank].size)
	b.unpack(dst, nowhere, b.receivePacked(b.leadersOf(b.localRank()), packBlock(b.rank), own), own)

	for owner, block := range blocks {
		if b.Feedback && !b.leadsBlock(owner) {
			b.clear(src.Plus(block.start), b.chunkOf(block.size))
		}
	}
}

// clearSource ends a call with error feedback on a lone host, where nothing is rounded and so nothing is lost.
func (b *builder) clearSource() {
	b.plan.OneShot = nil
	b.stage = b.lastStage
	if b.onDevice {
		b.reachPhase(b.lastPhase + 1)
	}
	blocks := []block{{size: b.bytes()}}
	if b.Kind != operation.AllReduce {
		blocks, _ = b.blocks(b.Src)
	}
	for _, block := range blocks {
		b.clear(src.Plus(block.start), b.chunkOf(block.size))
	}
}

// clear zeroes a piece.
func (b *builder) clear(place plan.Place, p piece) {
	if p.Width > 0 {
		b.add(plan.Step{Action: plan.Clear, To: place, Extent: p.Extent})
	}
}
