package algo

import (
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// A Broadcast is pipelined down a k-ary tree of hosts, chunk by chunk. Each node of the tree is a host, and the nodes are
// numbered in heap order from the root's. A host's local leader receives each chunk from its parent, sends it on to its
// children, and publishes it for the other ranks of its host to copy.
//
// The fan-out is the number of children of a node. A high fan-out makes few hops. A chain sends each byte only once from
// each host, so a long message moves at the speed of a link.

// broadcast is the algorithm with some fan-out.
type broadcast struct{ fanOut int }

var (
	directBroadcast = broadcast{fanOut: topo.MaxRanks} // a flat tree, which MPI calls linear
	treeBroadcast   = broadcast{fanOut: treeRadix}
	chainBroadcast  = broadcast{fanOut: 1}
)

// cost is the time in which the first chunk reaches the leaves, and the root then sends the rest.
func (tree broadcast) cost(b *builder) nanoseconds {
	children := min(tree.fanOut, len(b.Hosts)-1)
	hops := 0
	for reached, row := 1, 1; reached < len(b.Hosts); hops++ {
		row *= children
		reached += row
	}
	first := min(b.bytes(), linkChunk)
	return int64(hops)*(linkLatency+sendTime(children, first)) + sendTime(children, b.bytes()-first)
}

func (tree broadcast) build(b *builder) {
	if b.onDevice {
		tree.buildOnDevice(b)
		return
	}
	hosts := len(b.Hosts)
	switch {
	case hosts == 1:
		b.cut(b.bytes(), b.pipelineChunk())
	case b.MaxLocalRanks() == 1:
		b.cut(b.bytes(), linkChunk)
	default:
		b.cut(b.bytes(), plan.SlotSize)
	}
	if hosts > 1 {
		b.lastStage = 2 // receive, send on, and copy to the destination
	}
	b.nonTemporal = b.bytes() >= plan.NonTemporalFrom
	chunk := b.chunkOf(b.bytes())

	leader := b.localLeader(b.host(), 0)
	parent, children := tree.neighbours(b, 0)

	data := dst // where this host has the chunk
	if b.sharesHost() {
		b.useStaging(chunk.Width, b.rank == leader)
		data = b.slot(b.Index(leader), 0)
	}
	if b.rank != leader {
		b.await(0, b.Index(leader))
		b.copy(dst, data, chunk)
		return
	}
	if hosts == 1 && b.sharesHost() {
		b.keepAndPublish(dst, data, chunk)
		return
	}

	if !b.isRoot() {
		// The parent may send in another stage. That is safe, because the link between the two carries no other message.
		arrival := b.recv(parent, data, chunk)
		b.stage++
		b.wait(arrival)
	}
	if b.sharesHost() {
		if b.isRoot() {
			b.copy(data, src, chunk)
		}
		b.publish(0)
	}
	if b.isRoot() {
		data = src
	}
	for _, child := range children {
		b.send(child, data, chunk)
	}
	b.stage = b.lastStage // the next chunks go out first, since other ranks wait for those and none waits for this copy
	b.copy(dst, data, chunk)
}

// neighbours returns the local leaders of a shard on the parent of this rank's host, which the root's host does not
// have, and on its children.
func (tree broadcast) neighbours(b *builder, shard int) (parent int, children []int) {
	hosts, rootHost := len(b.Hosts), b.HostIndex(int(b.Root))
	leaderAt := func(node int) int { return b.localLeader(b.Hosts[(rootHost+node)%hosts], shard) }
	node := (b.HostIndex(b.rank) - rootHost + hosts) % hosts
	firstChild := node*tree.fanOut + 1
	for child := firstChild; child < min(hosts, firstChild+tree.fanOut); child++ {
		children = append(children, leaderAt(child))
	}
	return leaderAt(max(node-1, 0) / tree.fanOut), children
}
