package algo

import (
	"math/bits"
	"slices"

	"github.com/tutti-ccl/tutti/internal/plan"
)

// The "tree" AllGather is Bruck's algorithm, the form of recursive doubling that works for any number of hosts. It is for
// small blocks, and wins among many hosts or on oversubscribed cores.
//
// The first rank of each host is its local leader. It collects its host's blocks in a pack. In step k it sends its pack
// to the host 2^k places before it, and appends the pack of the host 2^k places after it. So a host has only log n
// messages to send and links to keep. The leader then publishes the pack, and every rank copies the blocks out of it.

// doublingAllGatherSuits reports whether there are more than two hosts, and all blocks fit in one slot and one round.
// Each step of the algorithm uses what the one before has received, which the tasks of a device plan cannot.
func doublingAllGatherSuits(b *builder) bool {
	largest := b.bytes()
	if b.Dst.Counts != nil {
		largest = slices.Max(b.Dst.Counts) * b.Type.Size()
	}
	return !b.onDevice && len(b.Hosts) > 2 && b.totalBytes() <= plan.SlotSize && largest <= b.largestChunk(plan.SlotSize)
}

func doublingAllGatherCost(b *builder) nanoseconds {
	total := b.totalBytes()
	foreign := total - total/len(b.Hosts)
	steps := bits.Len(uint(len(b.Hosts) - 1))
	return int64(steps)*b.hopTime() + b.onAllRanks(sendTime(steps, foreign/steps)+memoryTime(total))
}

func doublingAllGather(b *builder) {
	blocks, largest := b.blocks(b.Dst)
	b.setStride(largest, largest)

	// The pack holds the hosts in a circle that starts with this one.
	hosts := len(b.Hosts)
	hostAt := func(i int) []int { return b.Hosts[(b.HostIndex(b.rank)+i)%hosts] }
	offsets := make([]int, b.Size()) // of each rank's block in the pack
	ends := make([]int, hosts+1)     // the first i hosts end at ends[i]
	size := 0
	for i := range hosts {
		for _, rank := range hostAt(i) {
			offsets[rank] = size
			size += blocks[rank].size
		}
		ends[i+1] = size
	}

	var pack plan.Place
	if b.sharesHost() {
		b.useStaging(size, true)
		pack = b.slot(0, 1)
	} else {
		pack = b.scratch(whole(size))
	}
	if b.localRank() == 0 {
		b.copy(pack, src, whole(blocks[b.rank].size))
		for i, rank := range b.host()[1:] {
			b.await(0, i+1)
			b.copy(pack.Plus(offsets[rank]), b.slot(i+1, 0), whole(blocks[rank].size))
		}
		for held := 1; held < hosts; held *= 2 {
			more := min(held, hosts-held)
			b.send(hostAt(hosts - held)[0], pack, whole(ends[more]))
			b.wait(b.recv(hostAt(held)[0], pack.Plus(ends[held]), whole(ends[held+more]-ends[held])))
		}
		if b.sharesHost() {
			b.publish(1)
		}
	} else {
		b.copy(b.ownSlot(0), src, whole(blocks[b.rank].size))
		b.publish(0)
		b.await(1, 0)
	}
	for rank, block := range blocks {
		// Measuring to the end of the pack lets the copies of adjacent blocks merge into one step.
		inPack := plan.Extent{Width: block.size, Left: size - offsets[rank]}
		b.copy(dst.Plus(block.start), pack.Plus(offsets[rank]), piece{Extent: inPack})
	}
}
