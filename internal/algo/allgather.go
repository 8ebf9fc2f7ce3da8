package algo

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/plan"
)

// The direct AllGather takes one hop between hosts. Each rank sends its block once to every other host. There the block's
// local leader, which is the rank with the same local rank as the sender, receives it into its slot and publishes it.
// On a smaller host the local ranks wrap around, so a rank leads several blocks of one sending host.
//
// So a host takes in each foreign byte only once, and its ranks share that work. On a lone host, each rank publishes its
// block and copies those of the others.

func directAllGatherCost(b *builder) nanoseconds { return b.allPairsTime(b.totalBytes() / b.Size()) }

func directAllGather(b *builder) {
	blocks, largest := b.blocks(b.Dst)
	mostLed := b.mostBlocksPerLeader()
	b.lastStage = min(len(b.Hosts)-1, 1)
	limit := b.limits.linkChunk
	if b.MaxLocalRanks() > 1 {
		limit = min(b.limits.stagingChunk, b.limits.slot/mostLed)
	}
	if b.onDevice && len(b.Hosts) > 1 { // the ring holds this rank's block, and those that it leads
		limit = min(limit, b.limits.linkChunk, b.ringChunk(b.mostBlocksPerRank()))
	}
	b.cut(largest, limit)
	b.nonTemporal = largest*b.Size() >= plan.NonTemporalFrom

	b.reserveForAllBlocks()
	final := func(rank int) plan.Place { return dst.Plus(blocks[rank].start) }
	landing := final // where a rank's block arrives on this host
	if b.sharesHost() {
		b.useStaging(mostLed*b.plan.Stride, true)
		position := b.positionsInSlots()
		landing = func(rank int) plan.Place {
			return b.slot(b.Index(rank)%len(b.host()), 0).Plus(position[rank] * b.plan.Stride)
		}
	}

	own := b.chunkOf(blocks[b.rank].size)
	var arrivals []int
	for _, host := range others(b.HostIndex(b.rank), len(b.Hosts)) {
		b.send(b.localLeader(b.Hosts[host], b.localRank()), src, own)
		for i := b.localRank(); i < len(b.Hosts[host]); i += len(b.host()) {
			rank := b.Hosts[host][i]
			arrivals = append(arrivals, b.recv(rank, landing(rank), b.chunkOf(blocks[rank].size)))
		}
	}
	if !b.sharesHost() {
		b.copy(final(b.rank), src, own)
	}
	b.stage = b.lastStage
	b.wait(arrivals...)
	if !b.sharesHost() {
		return
	}

	b.keepAndPublish(final(b.rank), landing(b.rank), own)
	b.await(0, b.localPeers()...)
	for _, rank := range others(b.rank, b.Size()) {
		b.copy(final(rank), landing(rank), b.chunkOf(blocks[rank].size))
	}
}

// reserveForAllBlocks makes room for a send and a receive for each host and, on a shared host, a copy of each block.
func (b *builder) reserveForAllBlocks() {
	steps := 2 * len(b.Hosts)
	if b.sharesHost() {
		steps += b.Size()
	}
	b.reserve(steps)
}

// positionsInSlots returns, for each rank's block, its position among the blocks that have the same leader on this host.
func (b *builder) positionsInSlots() []int {
	position := make([]int, b.Size())
	led := make([]int, len(b.host())) // the blocks so far, by local leader
	for rank := range position {
		leader := b.Index(rank) % len(led)
		position[rank] = led[leader]
		led[leader]++
	}
	return position
}

// mostBlocksPerLeader returns a bound on the number of blocks that any rank leads on a host that has a staging buffer.
// The bound is the same on every rank.
func (b *builder) mostBlocksPerLeader() (most int) {
	fewestRanks := b.MaxLocalRanks()
	for _, host := range b.Hosts {
		if len(host) > 1 {
			fewestRanks = min(fewestRanks, len(host))
		}
	}
	for _, host := range b.Hosts {
		most += divideUp(len(host), fewestRanks)
	}
	return most
}

// mostBlocksPerRank is mostBlocksPerLeader for all hosts, including those of one rank.
func (b *builder) mostBlocksPerRank() int {
	if slices.ContainsFunc(b.Hosts, func(host []int) bool { return len(host) == 1 }) {
		return b.Size()
	}
	return b.mostBlocksPerLeader()
}
