package algo

// This file has the terms of the cost model. Each algorithm states its own cost in them, beside its builder.

// nanoseconds is an estimated time. It need only be good enough to put the algorithms in the right order.
type nanoseconds = int64

// The model's parameters are fixed, and not measured at run time, because all ranks must choose alike.
const (
	linkLatency    nanoseconds = 10_000 // from a send until its receiver sees it
	linkPerMessage nanoseconds = 5_000  // of the sender's time
	linkPerKiB     nanoseconds = 300    // of the sender's time

	stagingLatency nanoseconds = 150   // from a publication until another core sees it
	contextSwitch  nanoseconds = 1_500 // to switch a core from one rank to the next
	memoryPerKiB   nanoseconds = 40    // to read or to write

	gpuTick         nanoseconds = 2_500 // for the barrier between the GPUs of a host, and the start of the tasks
	gpuLinkPerKiB   nanoseconds = 3     // to read another GPU's memory
	gpuMemoryPerKiB nanoseconds = 1     // to read or to write a GPU's own
)

// sendTime is the time that one rank takes to send that many messages of size bytes each.
func sendTime(messages, size int) nanoseconds {
	return int64(messages) * (linkPerMessage + int64(size)*linkPerKiB>>10)
}

// memoryTime is the time that one rank takes to read or write size bytes.
func memoryTime(size int) nanoseconds { return int64(size) * memoryPerKiB >> 10 }

func gpuLinkTime(size int) nanoseconds   { return int64(size) * gpuLinkPerKiB >> 10 }
func gpuMemoryTime(size int) nanoseconds { return int64(size) * gpuMemoryPerKiB >> 10 }

// onAllRanks is how long some work takes if every rank does it at once, given that ranks may share a core.
func (b *builder) onAllRanks(work nanoseconds) nanoseconds { return work * int64(b.RanksPerCore) }

// hopTime is the time lost while a message travels. An oversubscribed core loses less, since it runs other ranks meanwhile.
func (b *builder) hopTime() nanoseconds { return linkLatency / int64(b.RanksPerCore) }

// allPairsTime is the time in which each rank sends size bytes to every other host, and receives as many from each.
func (b *builder) allPairsTime(size int) nanoseconds {
	return b.hopTime() + b.onAllRanks(sendTime(len(b.Hosts)-1, size))
}

// hostBarrierTime is the time until all the ranks of a host have seen each other publish.
func (b *builder) hostBarrierTime() nanoseconds {
	return stagingLatency + int64(b.RanksPerCore-1)*contextSwitch
}

// stagingTime is the time in which each rank of a host writes size bytes to the staging buffer, and reads as many.
func (b *builder) stagingTime(size int) nanoseconds {
	return b.hostBarrierTime() + b.onAllRanks(memoryTime(2*size))
}

// messageTime returns how long a message between this rank and a peer travels, and how long it keeps one of them busy.
func (b *builder) messageTime(peer, size int) (latency, work nanoseconds) {
	if b.HostIndex(peer) == b.HostIndex(b.rank) {
		return stagingLatency, b.onAllRanks(memoryTime(2 * size))
	}
	return linkLatency, b.onAllRanks(sendTime(1, size))
}

// pairwiseCost is the cost of a collective that sends one message for each pair of ranks, or for each pair with the root.
// A rank other than the root counts only its own message. So ranks may get different costs, and no choice may rest on them.
func pairwiseCost(b *builder) nanoseconds {
	var longest, total nanoseconds
	for peer := range b.Size() {
		if b.Kind.Rooted() && !b.isRoot() && peer != int(b.Root) {
			continue
		}
		latency, work := b.messageTime(peer, b.pairCount(peer)*b.Type.Size())
		longest = max(longest, latency)
		total += work
	}
	return longest + total
}

// pairCount returns the number of elements that this rank sends to a peer or receives from it, whichever is greater.
func (b *builder) pairCount(peer int) int {
	sent, received := b.Src.Counts, b.Dst.Counts
	switch {
	case sent != nil && received != nil:
		return max(sent[peer], received[peer])
	case sent != nil:
		return sent[peer]
	case received != nil:
		return received[peer]
	default:
		return max(int(b.Count), b.Own)
	}
}
