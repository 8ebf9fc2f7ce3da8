package algo

import (
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// A broadcast flows down a tree of hosts, chunk by chunk. One rank of each host
// receives it, passes it on, and publishes it for the rest to copy.
//
// The value is the number of children. Many children make few hops; a chain
// sends each byte once, so a long message moves at the speed of a link.
type broadcast int

var broadcasts = []algorithm{
	broadcast(topo.MaxRanks).named("direct"),
	broadcast(4).named("tree"),
	broadcast(1).named("chain"),
}

func (fanOut broadcast) named(name string) algorithm {
	return algorithm{name: name, cost: fanOut.cost, build: fanOut.build}
}

func (fanOut broadcast) cost(b *builder) nanoseconds {
	children, hops := min(int(fanOut), len(b.Hosts)-1), 0
	for reached, row := 1, 1; reached < len(b.Hosts); hops++ {
		row *= children
		reached += row
	}
	first := min(b.bytes(), linkChunk)
	return int64(hops)*(linkLatency+sending(children, first)) + sending(children, b.bytes()-first)
}

func (fanOut broadcast) build(b *builder) {
	hosts := len(b.Hosts)
	switch {
	case hosts == 1:
		b.cut(b.bytes(), b.flowChunk())
	case b.MaxLocalRanks() == 1:
		b.cut(b.bytes(), linkChunk)
	default:
		b.cut(b.bytes(), plan.SlotSize)
	}
	if hosts > 1 {
		b.lastStage = 2
	}
	b.stream = b.bytes() >= plan.NonTemporalFrom
	chunk := b.chunkOf(b.bytes())

	// Hosts are numbered from the root's, in heap order.
	top := b.HostIndex(int(b.Root))
	node := (b.HostIndex(b.rank) - top + hosts) % hosts
	carrierAt := func(node int) int { return b.carrier(b.Hosts[(top+node)%hosts], 0) }
	carrier := carrierAt(node)

	data := dst
	if len(b.host()) > 1 {
		b.useBoard(chunk.Width, b.rank == carrier)
		data = b.slot(b.Index(carrier), 0)
	}
	if b.rank != carrier {
		b.await(0, b.Index(carrier))
		b.copy(dst, data, chunk)
		return
	}

	if hosts == 1 && b.plan.UsesStaging {
		b.keepAndPublish(dst, data, chunk)
		return
	}
	if !b.isRoot() {
		arrival := b.recv(carrierAt((node-1)/int(fanOut)), data, chunk)
		b.stage++ // a link carries one kind of message, so its ends need not share a stage
		b.wait(arrival)
	}
	if b.plan.UsesStaging {
		if b.isRoot() {
			b.copy(data, src, chunk)
		}
		b.publish(0)
	}
	if b.isRoot() {
		data = src
	}
	for child := node*int(fanOut) + 1; child < min(hosts, (node+1)*int(fanOut)+1); child++ {
		b.send(carrierAt(child), data, chunk)
	}
	b.stage = b.lastStage // the next chunks go out first, since other ranks wait for those and none for this
	b.copy(dst, data, chunk)
}
