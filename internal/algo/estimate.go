package algo

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/operation"
)

// Estimate returns the cost model's time for a valid collective. It has no part in choosing a plan.
func (p *Planner) Estimate(shape *operation.Shape) time.Duration {
	b := p.builderFor(shape)
	chosen := choose(b, algorithmsFor(shape.Kind), p.tuning.Algorithm)
	switch shape.Kind {
	case operation.Barrier, operation.AllReduce, operation.Reduce:
		return time.Duration(chosen.cost(b))
	case operation.Broadcast:
		return time.Duration(b.betweenHosts(chosen) + b.onBoard(b.bytes()))
	case operation.AllGather, operation.ReduceScatter:
		return time.Duration(b.betweenHosts(chosen) + b.onBoard(b.bytes()*b.Size()))
	case operation.AllGatherV, operation.ReduceScatterV: // their count is that of all blocks together
		return time.Duration(b.betweenHosts(chosen) + b.onBoard(b.bytes()))
	}
	return time.Duration(b.pairwiseCost())
}

// EstimateMessage returns the cost model's time for a Send or Recv of that many bytes.
func (p *Planner) EstimateMessage(peer, size int) time.Duration {
	latency, work := (&builder{Topology: p.topology}).message(p.rank, peer, size)
	return time.Duration(latency + work)
}

// betweenHosts is the cost of an algorithm whose model leaves out the work within a host, which all its rivals share.
func (b *builder) betweenHosts(a algorithm) nanoseconds {
	if len(b.Hosts) == 1 {
		return 0
	}
	return a.cost(b)
}

// onBoard is the time in which each rank of a host writes some bytes, and reads as many.
func (b *builder) onBoard(size int) nanoseconds { return b.meeting() + b.together(touching(2*size)) }

// message returns how long a message between two ranks travels, and how long it keeps one of them busy.
func (t *builder) message(from, to, size int) (latency, work nanoseconds) {
	if t.HostIndex(from) == t.HostIndex(to) {
		return boardLatency, t.together(touching(2 * size))
	}
	return linkLatency, t.together(sending(1, size))
}

// pairwiseCost is the time of a collective that has one message for each pair. A rank other than the root knows only of its own.
func (b *builder) pairwiseCost() nanoseconds {
	var longest, total nanoseconds
	for peer := range b.Size() {
		if b.Kind.Rooted() && !b.isRoot() && peer != int(b.Root) {
			continue
		}
		count := max(int(b.Count), b.Own)
		if b.Src.Counts != nil || b.Dst.Counts != nil {
			count = max(countOf(b.Src, peer), countOf(b.Dst, peer))
		}
		latency, work := b.message(b.rank, peer, count*b.Type.Size())
		longest = max(longest, latency)
		total += work
	}
	return longest + total
}

func countOf(l operation.Layout, rank int) int {
	if l.Counts == nil {
		return 0
	}
	return l.Counts[rank]
}
