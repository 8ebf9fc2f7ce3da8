package algo

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
)

// In an exchange, which is also called a one-shot collective, each rank of one host publishes its whole source in the
// staging buffer, and takes what it needs from those of the others. If there is a root, only one side publishes.
// That is one hop, and so regular that the engine's fast path can run it from a plan.OneShot, without the steps.

const (
	// smallExchange is the size of source up to which the steps of a plan cost more than publishing bytes that nobody needs.
	smallExchange = 8 << 10
	// mostExchangedWithRoot bounds the bytes that a root publishes or reads. From there on, a pipeline of chunks is faster.
	mostExchangedWithRoot = 32 << 10
)

// exchanges reports whether the operation is to be an exchange. An AllReduce or a Barrier becomes one by its cost instead.
func (b *builder) exchanges() bool {
	if len(b.Hosts) > 1 || b.Size() == 1 || b.chunkLimit > 0 {
		return false
	}
	switch b.Kind {
	case operation.Broadcast:
		return b.bytes() <= mostExchangedWithRoot
	case operation.Reduce:
		return b.bytes() <= smallExchange || (b.Size()-1)*b.bytes() <= mostExchangedWithRoot
	case operation.AllGather, operation.ReduceScatter, operation.AllToAll:
		return b.sourceBytes() <= smallExchange
	}
	return false
}

// sourceBytes returns the size of a source buffer, on the ranks that have one.
func (b *builder) sourceBytes() int {
	if _, role := b.Kind.Roles(true); role == operation.Blocked {
		return b.Size() * b.bytes()
	}
	return b.bytes()
}

// oneShot derives this rank's part in an exchange from the roles of the operation's buffers.
func (b *builder) oneShot() *plan.OneShot {
	shot := &plan.OneShot{
		Publishes: true, Size: b.sourceBytes(), End: b.Size(), Block: b.bytes(),
		Reduces: b.Kind.Reduces(), Symmetric: !b.Kind.Rooted(),
	}
	if shot.Size > shot.Block {
		shot.Offset = b.rank * shot.Block
	}
	otherDst, otherSrc := b.Kind.Roles(false)
	switch {
	case shot.Symmetric:
	case otherSrc == operation.Unused: // the data flows from the root
		shot.Publishes = b.isRoot()
		shot.First, shot.End = int(b.Root), int(b.Root)+1
	case otherDst == operation.Unused && b.isRoot(): // the data flows to this rank
		shot.Publishes = false
	case otherDst == operation.Unused: // the data flows to another rank
		shot.End = 0
	}
	shot.AwaitsAll = shot.End-shot.First == b.Size() || b.Size() == 2 && !shot.Publishes
	return shot
}

// exchange builds the steps that do what the plan's OneShot says.
func exchange(b *builder) {
	shot := b.oneShot()
	b.plan.OneShot = shot
	b.setStride(shot.Block, shot.Block)
	b.useStaging(shot.Size, shot.Publishes)
	if shot.Publishes {
		b.copy(b.slot(b.localRank(), 0), src, whole(shot.Size))
		b.publish(0)
	}

	var awaited []int
	for _, rank := range others(b.localRank(), b.Size()) {
		if shot.First <= rank && rank < shot.End {
			awaited = append(awaited, rank)
		}
	}
	b.await(0, awaited...)

	block := b.chunkOf(shot.Block)
	inputs := b.hostInputs(src.Plus(shot.Offset), shot.Offset)[shot.First:shot.End]
	if shot.Reduces && len(inputs) > 0 {
		b.reduce(dst, plan.Place{}, inputs, block, true)
		return
	}
	for i, input := range inputs {
		b.copy(dst.Plus(i*shot.Block), input.Place, block)
	}
}
