package algo

import (
	"math/bits"

	"github.com/tutti-ccl/tutti/internal/plan"
)

// doubling is the AllGather for small blocks. The first rank of each host packs its host's blocks. In each step it
// passes its pack to a host twice as far before it, and appends that of the host as far after it. So each block
// spreads along a binomial tree, and a host has log n messages to send and links to keep.
var doubling = algorithm{name: "tree", suits: fitsOnePack, cost: doublingCost, build: double}

func fitsOnePack(b *builder) bool {
	total, largest := b.gathered()
	return len(b.Hosts) > 2 && total <= plan.SlotSize && largest <= b.largestChunk(plan.SlotSize)
}

// gathered returns the size of all blocks together, and of the largest.
func (b *builder) gathered() (total, largest int) {
	if b.Dst.Counts == nil {
		return b.bytes() * b.Size(), b.bytes()
	}
	for _, count := range b.Dst.Counts {
		total, largest = total+count*b.Type.Size(), max(largest, count*b.Type.Size())
	}
	return total, largest
}

func doublingCost(b *builder) nanoseconds {
	total, _ := b.gathered()
	steps := bits.Len(uint(len(b.Hosts) - 1))
	return int64(steps)*b.hop() + b.together(sending(steps, (total-total/len(b.Hosts))/steps)+touching(total))
}

func double(b *builder) {
	blocks, largest := b.blocks(b.Dst)
	b.setStride(largest, largest)

	// The pack has the hosts in a circle from this one. The first i of them end at ends[i].
	hosts, own := len(b.Hosts), b.HostIndex(b.rank)
	hostAt := func(i int) []int { return b.Hosts[(own+i)%hosts] }
	packed, ends := make([]int, b.Size()), make([]int, hosts+1)
	for i := range hosts {
		ends[i+1] = ends[i]
		for _, rank := range hostAt(i) {
			packed[rank], ends[i+1] = ends[i+1], ends[i+1]+blocks[rank].size
		}
	}

	shared, packs := len(b.host()) > 1, b.index() == 0
	var pack plan.Place
	if shared {
		b.useBoard(ends[hosts], true)
		pack = b.slot(0, 1)
	} else {
		pack = b.scratch(whole(ends[hosts]))
	}
	if packs {
		b.copy(pack, src, whole(blocks[b.rank].size))
		for i, rank := range b.host()[1:] {
			b.await(0, i+1)
			b.copy(pack.Plus(packed[rank]), b.slot(i+1, 0), whole(blocks[rank].size))
		}
		for held := 1; held < hosts; held *= 2 {
			more := min(held, hosts-held)
			b.send(hostAt(hosts - held)[0], pack, whole(ends[more]))
			b.wait(b.recv(hostAt(held)[0], pack.Plus(ends[held]), whole(ends[held+more]-ends[held])))
		}
		if shared {
			b.publish(1)
		}
	} else {
		b.copy(b.slot(b.index(), 0), src, whole(blocks[b.rank].size))
		b.publish(0)
		b.await(1, 0)
	}
	for rank, block := range blocks {
		inPack := plan.Extent{Width: block.size, Left: ends[hosts] - packed[rank]} // so that neighbours make one step
		b.copy(dst.Plus(block.start), pack.Plus(packed[rank]), piece{Extent: inPack})
	}
}
