package algo

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
)

// In an exchange each rank of one host publishes its whole source, and takes what it needs from all the others'.
// With a root, only one side publishes.
// That is one hop, and so regular that the engine can do it without reading the plan. An AllReduce is the same.

// smallExchange is the size of source up to which the hop costs more than the bytes that nobody needs.
const smallExchange = 2 << 10

// exchanges reports whether a call other than an AllReduce is to be one.
func (b *builder) exchanges() bool {
	if len(b.Hosts) > 1 || b.Size() == 1 || b.chunkLimit > 0 || plan.Published(&b.Call, b.Size()) > smallExchange {
		return false
	}
	switch b.Kind {
	case operation.Reduce, operation.Broadcast, operation.AllGather, operation.ReduceScatter, operation.AllToAll:
		return true
	}
	return false
}

func exchange(b *builder) {
	published := plan.Published(&b.Call, b.Size())
	b.setStride(b.bytes(), b.bytes())
	b.plan.OneShot = true
	gives, takes := plan.Roles(&b.Call, b.rank)
	if b.useBoard(published, gives); gives {
		b.copy(b.slot(b.index(), 0), src, whole(published))
		b.publish(0)
	}
	if root := int(b.Root); b.Kind == operation.Broadcast && !b.isRoot() {
		b.await(0, root)
	} else if takes && b.Kind != operation.Broadcast {
		b.await(0, others(b.index(), b.Size())...)
	}

	block, own := b.chunkOf(b.bytes()), 0
	if published > b.bytes() {
		own = b.rank * b.bytes()
	}
	switch inputs := b.hostInputs(src.Plus(own), own); {
	case b.Kind == operation.Broadcast:
		b.copy(dst, inputs[b.Root].Place, block)
	case !b.Kind.Reduces():
		for rank, input := range inputs {
			b.copy(dst.Plus(rank*b.bytes()), input.Place, block)
		}
	case takes:
		b.reduce(dst, plan.Place{}, inputs, block, true)
	}
}
