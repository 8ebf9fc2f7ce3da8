package algo

import "github.com/tutti-ccl/tutti/internal/plan"

// Between GPUs, a long Broadcast is a scatter followed by an all-gather. If all read the root's window, its link would carry
// the message once for each of them, and one adapter of each host would do all the sending.
//
// On the root's host, each of the other ranks takes one part of the chunk from the root, and the remaining parts from
// each other. Between hosts, the chunk is cut into a shard for each local rank. Each shard goes down the tree of hosts
// through its own local leaders, and the ranks of a host then gather the shards from those.
//
// A short message is one shard, and all the ranks of a host read it from its local leader.

// slicedBroadcastFrom is the size from which spreading a message over all links gains more than another tick costs.
const slicedBroadcastFrom = 512 << 10

func (tree broadcast) buildOnDevice(b *builder) {
	shards := 1
	if b.bytes() >= b.largestChunk(slicedBroadcastFrom) {
		shards = b.MaxLocalRanks()
	}
	limit := b.limits.slot
	if len(b.Hosts) > 1 {
		b.lastStage = 2
		limit = min(limit, shards*min(b.limits.linkChunk, b.ringChunk(b.mostLed(shards))))
	}
	b.cut(b.bytes(), limit)
	chunk := b.chunkOf(b.bytes())
	if b.sharesHost() {
		b.useStaging(chunk.Width, true)
	}

	onRootHost := b.HostIndex(b.rank) == b.HostIndex(int(b.Root))
	if onRootHost {
		b.spreadFromRoot(chunk, shards > 1)
	}
	for shard := 0; shard < shards && len(b.Hosts) > 1; shard++ {
		if b.localLeader(b.host(), shard) == b.rank {
			tree.forwardShard(b, shard, b.part(chunk, shard, shards), onRootHost)
		}
	}
	if onRootHost || !b.sharesHost() {
		return
	}
	b.stage = 1
	b.reachPhase(1)
	for _, shard := range rotated(b.localRank()%shards, shards) {
		if leader := b.localLeader(b.host(), shard); leader != b.rank {
			p := b.part(chunk, shard, shards)
			b.copy(dst.Plus(p.start), b.slot(b.Index(leader), 0).Plus(p.start), p)
		}
	}
}

// spreadFromRoot brings a chunk to the destinations of the root's host. If shards go on to
// other hosts, it ends in the phase in which a rank may read its destination.
func (b *builder) spreadFromRoot(chunk piece, sliced bool) {
	root := b.Index(int(b.Root))
	receivers := others(root, len(b.host()))
	own := (b.localRank() - root - 1 + len(b.host())) % len(b.host()) // this rank's index in receivers
	phases := 1
	if sliced && len(receivers) > 1 {
		phases = 2
	}
	switch {
	case len(receivers) == 0:
		b.copy(dst, src, chunk)
		return
	case b.isRoot():
		b.copyTwice(dst, b.ownSlot(0), src, chunk)
	case phases == 1:
		b.reachPhase(1)
		b.copy(dst, b.slot(root, 0), chunk)
	default:
		b.reachPhase(1)
		p := b.part(chunk, own, len(receivers))
		b.copyTwice(dst.Plus(p.start), b.ownSlot(1).Plus(p.start), b.slot(root, 0).Plus(p.start), p)
		b.reachPhase(2)
		for _, i := range others(own, len(receivers)) {
			p := b.part(chunk, i, len(receivers))
			b.copy(dst.Plus(p.start), b.slot(receivers[i], 1).Plus(p.start), p)
		}
	}
	b.reachPhase(phases)
	if sliced && len(b.Hosts) > 1 {
		b.reachPhase(phases + 1)
	}
}

// forwardShard takes a shard that this rank leads from its parent in the tree, or on the root's host from the
// rank's own buffer, and sends it to its children.
func (tree broadcast) forwardShard(b *builder, shard int, p piece, onRootHost bool) {
	parent, children := tree.neighbours(b, shard)
	var data plan.Place
	switch {
	case !onRootHost:
		b.stage = 0
		data = b.scratch(p)
		arrival := b.recv(parent, data, p)
		b.stage++
		b.wait(arrival)
		if b.sharesHost() {
			b.copyTwice(dst.Plus(p.start), b.ownSlot(0).Plus(p.start), data, p)
		} else {
			b.copy(dst.Plus(p.start), data, p)
		}
	case b.isRoot():
		data = src.Plus(p.start)
	default:
		data = dst.Plus(p.start)
	}
	for _, child := range children {
		b.send(child, data, p)
	}
}
