package algo

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// AllReduce, Reduce and Barrier, which is an AllReduce of nothing, share one hierarchical scheme.
//
// A chunk is cut into shards, and on each host every shard has a local leader. Each rank publishes the shards that it
// does not lead. A local leader reduces its shard from its host's slots, combines it with the same shard on the other
// hosts (allreduce_interhost.go), and publishes the result for its host to copy.
//
// A sharded reduction is a reduce-scatter followed by an all-gather, which is also called two-shot. It has as many shards
// as the largest host has ranks, so on a smaller host a rank leads several. Each rank reads and writes about three times
// the message, however many ranks there are. The other reductions have one shard, and so less to coordinate.
//
// There is no ring algorithm, because a ring would round narrow floats once for each hop.

// reduction is one variant of that scheme.
type reduction struct {
	sharded  bool // every rank leads a shard, and the hosts split each shard further among them
	allPairs bool // at the last level everyone sends to everyone and reduces everything, which saves a hop
	radix    int  // the most hosts that are combined in one level
}

const (
	// treeRadix is the radix of the algorithms that keep the number of messages and links low.
	treeRadix = 4
	// wideRadix is the number of hosts among which narrow floats are rounded only once.
	wideRadix = 64
)

var (
	// directReduction is one-shot: everyone reduces everything, in one hop.
	directReduction = reduction{allPairs: true, radix: wideRadix}
	// treeReduction reduces up a tree of hosts, and broadcasts down it.
	treeReduction = reduction{radix: treeRadix}
	// slicesReduction is reduce-scatter + all-gather: each rank reduces one shard.
	slicesReduction = reduction{sharded: true, radix: wideRadix}
	// gridReduction is reduce-scatter + all-gather in levels of four hosts, like recursive halving and doubling.
	gridReduction = reduction{sharded: true, radix: treeRadix}
)

// adaptedTo returns the variant that r becomes for b's call.
func (r reduction) adaptedTo(b *builder) reduction {
	if b.Kind.Rooted() {
		r.allPairs = false // only the root wants the result
	}
	if b.reducesOnce {
		r.radix = topo.MaxRanks
	} else if b.Type.IsNarrow() {
		r.radix = wideRadix
	}
	return r
}

// pipelinesToRoot reports whether the root of a lone host reduces each chunk while the other ranks publish the next.
func (r reduction) pipelinesToRoot(b *builder) bool {
	return b.Kind.Rooted() && !r.sharded && len(b.Hosts) == 1
}

func (r reduction) cost(b *builder) nanoseconds {
	r = r.adaptedTo(b)
	return r.intraHostCost(b) + r.interHostCost(b, b.bytes())
}

func (r reduction) intraHostCost(b *builder) nanoseconds {
	if b.onDevice {
		return r.betweenGPUsCost(b)
	}
	size, ranks := b.bytes(), b.MaxLocalRanks()
	barrier := b.hostBarrierTime()
	flags := int64(ranks) * stagingLatency // a rank reads the flags of all, but those cache misses mostly overlap
	switch {
	case ranks == 1:
		return 0
	case r.allPairs && len(b.Hosts) == 1 && ranks == 2 && size <= stagingChunk:
		// As much crosses between two ranks as in a sharded reduction, and what they read in addition is in their caches.
		return barrier + b.onAllRanks(memoryTime(3*size))
	case r.allPairs && len(b.Hosts) == 1:
		return barrier + b.onAllRanks(memoryTime((ranks+2)*size)+flags/8)
	case r.pipelinesToRoot(b):
		return barrier + max(b.onAllRanks(memoryTime(size)), memoryTime(ranks*size))
	case r.sharded:
		return 2*barrier + b.onAllRanks(memoryTime(3*size)+flags/4)
	default:
		return 2*barrier + b.onAllRanks(memoryTime(2*size)) + memoryTime(ranks*size) + flags/8
	}
}

// betweenGPUsCost is intraHostCost for device memory.
func (r reduction) betweenGPUsCost(b *builder) nanoseconds {
	size, peers := b.bytes(), b.MaxLocalRanks()-1
	switch {
	case peers == 0:
		return 0
	case r.allPairs && len(b.Hosts) == 1, r.pipelinesToRoot(b):
		return 2*gpuTick + gpuLinkTime(peers*size) + gpuMemoryTime(4*size)
	case r.sharded:
		return 3*gpuTick + gpuLinkTime(2*peers*size/(peers+1)) + gpuMemoryTime(3*size)
	default:
		return 3*gpuTick + gpuLinkTime(2*peers*size) + gpuMemoryTime(4*size)
	}
}

func (r reduction) build(b *builder) {
	r = r.adaptedTo(b)
	b.lastStage = r.interHostStages(len(b.Hosts))
	switch {
	case len(b.Hosts) > 1:
		b.cut(b.bytes(), r.interHostChunk(b, b.depth()))
	case r.pipelinesToRoot(b):
		b.cut(b.bytes(), b.pipelineChunk())
	case b.readsResultsInPlace():
		b.cut(b.bytes(), zeroCopyChunk)
	default:
		b.cut(b.bytes(), b.limits.slot)
	}
	b.nonTemporal = b.bytes() >= plan.NonTemporalFrom
	chunk := b.chunkOf(b.bytes())

	switch {
	case b.Size() == 1:
		b.reduce(dst, nowhere, b.hostInputs(src, 0), chunk, true)
	case len(b.Hosts) == 1 && r.allPairs:
		oneShotAllReduce(b, chunk)
	default:
		r.reduceByShards(b, chunk, dst)
	}
}

// oneShotAllReduce has every rank of a lone host publish the whole chunk, and reduce the chunks of all.
func oneShotAllReduce(b *builder, chunk piece) {
	if b.plan.Rounds == 1 && chunk.Width < stagingChunk && !b.onDevice {
		b.plan.OneShot = b.oneShot()
	}
	b.useStaging(chunk.Width, true)
	b.copy(b.ownSlot(0), src, chunk)
	b.publish(0)
	b.await(0, b.localPeers()...)
	b.reduce(dst, nowhere, b.hostInputs(src, 0), chunk, true)
}

// reduceByShards reduces a chunk of the source through the local leaders, and leaves the result at into on the ranks that
// want it. Ranks publish their inputs in phase 0, and local leaders publish their results in phase 1.
func (r reduction) reduceByShards(b *builder, chunk piece, into plan.Place) {
	shards := 1
	if r.sharded {
		shards = b.MaxLocalRanks()
	}
	var led, ledByOthers []int
	for shard := range shards {
		if b.localLeader(b.host(), shard) == b.rank {
			led = append(led, shard)
		} else {
			ledByOthers = append(ledByOthers, shard)
		}
	}

	if b.sharesHost() {
		b.useStaging(chunk.Width, len(ledByOthers) > 0 || b.localPeerWantsResult())
		if !b.plan.ZeroCopy {
			b.stageShards(chunk, shards, ledByOthers)
		}
		b.lastPhase = 2 // whichever of the two phases this rank awaits
		if r.pipelinesToRoot(b) {
			b.lastPhase = 1
		}
	}
	for _, shard := range led {
		b.stage = 0
		if p := b.part(chunk, shard, shards); b.quantizes {
			b.leadQuantizedShard(shard, p)
		} else {
			r.leadShard(b, shard, p, into)
		}
	}

	b.stage = b.lastStage
	if len(led) > 0 && b.localPeerWantsResult() {
		b.publish(1)
	}
	if !b.wantsResult() {
		return
	}
	if b.onDevice { // so that the GPUs do not all read the same peer first
		first, _ := slices.BinarySearch(ledByOthers, b.localRank())
		ledByOthers = slices.Concat(ledByOthers[first:], ledByOthers[:first])
	}
	for _, shard := range ledByOthers {
		p := b.part(chunk, shard, shards)
		leader := b.Index(b.localLeader(b.host(), shard))
		b.await(1, leader)
		result := b.slot(leader, 1)
		if b.readsResultsInPlace() {
			result = plan.Place{Space: plan.MappedDst, Owner: leader}
		}
		b.copy(into.Plus(p.start), result.Plus(p.start), p)
	}
}

// stageShards publishes the shards of a chunk that other ranks lead. If this rank leads any, it awaits their inputs.
func (b *builder) stageShards(chunk piece, shards int, ledByOthers []int) {
	for _, shard := range ledByOthers {
		p := b.part(chunk, shard, shards)
		b.copy(b.ownSlot(0).Plus(p.start), src.Plus(p.start), p)
	}
	if len(ledByOthers) > 0 {
		b.publish(0)
	}
	if len(ledByOthers) < shards {
		b.await(0, b.localPeers()...)
	}
}

// wantsResult reports whether this rank gets the result of a reduction.
func (b *builder) wantsResult() bool { return !b.Kind.Rooted() || b.isRoot() }

// localPeerWantsResult reports whether another rank of this host gets the result of a reduction.
func (b *builder) localPeerWantsResult() bool {
	if b.Kind.Rooted() {
		return !b.isRoot() && b.HostIndex(int(b.Root)) == b.HostIndex(b.rank)
	}
	return b.sharesHost()
}

// leadShard produces the result of a shard that this rank leads. The shard is piece p of the chunk.
func (r reduction) leadShard(b *builder, shard int, p piece, into plan.Place) {
	own, final := src.Plus(p.start), into.Plus(p.start)
	var result plan.Place
	switch {
	case b.localPeerWantsResult() && !b.readsResultsInPlace():
		result = b.ownSlot(1).Plus(p.start)
	case b.wantsResult():
		result = final
	default:
		result = b.scratch(p)
	}
	if len(b.Hosts) == 1 {
		if b.wantsResult() && result != final {
			b.reduce(final, result, b.hostInputs(own, p.start), p, true)
		} else {
			b.reduce(result, nowhere, b.hostInputs(own, p.start), p, !b.readsResultsInPlace())
		}
		return
	}

	target := everyone
	if b.Kind.Rooted() {
		target = b.HostIndex(int(b.Root))
	}
	if b.onDevice {
		r.leadShardThroughRing(b, shard, target, p, result)
		return
	}
	if b.sharesHost() {
		b.reduce(result, nowhere, b.hostInputs(own, p.start), p, false)
		own = result
	}
	r.reduceAcrossHosts(b, b.leadersOf(shard), b.HostIndex(b.rank), target, p, own, result)
	b.stage = b.lastStage
	if b.wantsResult() {
		b.copy(final, result, p)
	}
}

// leadShardThroughRing is the part of leadShard between hosts, for device memory. The GPU reduces its host's inputs into
// the ring, and does every later reduction there. The shard's result is left at result, and in the destination if it is wanted.
func (r reduction) leadShardThroughRing(b *builder, shard, target int, p piece, result plan.Place) {
	own, final, inRing := src.Plus(p.start), dst.Plus(p.start), result
	if result.Space != plan.Scratch {
		inRing = b.scratch(p)
	}
	if b.sharesHost() {
		b.reduce(inRing, nowhere, b.hostInputs(own, p.start), p, false)
	} else {
		b.copy(inRing, own, p)
	}
	// If the last stage reduces, nothing can copy its result in the same tick. It then writes the result in place.
	out := inRing
	if r.isAllPairs(r.level(len(b.Hosts))) {
		out = result
	}
	r.reduceAcrossHosts(b, b.leadersOf(shard), b.HostIndex(b.rank), target, p, inRing, out)
	b.stage = b.lastStage
	b.copy(result, out, p)
	if b.wantsResult() && result != final {
		phase := b.phase
		b.reachPhase(2)
		b.copy(final, result, p)
		b.phase = phase
	}
}
