package algo

import (
	"cmp"
	"slices"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// builder holds one call as one rank sees it, and collects the steps of that rank's plan.
//
// An algorithm adds the steps for one chunk, each in a stage of the pipeline. What is sent in one stage is waited for in
// a later one, so the rank works on other chunks while it travels. Both ends of a message start it in the same stage,
// which keeps the messages on a link in the same order at both ends.
type builder struct {
	*topo.Topology
	*operation.Shape
	rank        int
	chunkLimit  int  // an upper bound on the chunk, or 0
	reducesOnce bool // each result must come from one reduction of the original inputs
	quantizes   bool // what crosses hosts is rounded to blocks
	limits      limits

	// largestOnHost is the largest block that a rank of this host has in a pairwise call on device memory, in bytes.
	largestOnHost int
	deviceState

	plan        plan.Plan
	stage       int  // the stage of the steps that are being added
	lastStage   int  // must be the same on every rank
	slotSize    int  // the bytes that a rank publishes in a round
	nonTemporal bool // the result is so large that its final stores should bypass the cache
}

var (
	src     = plan.Place{Space: plan.Src}
	dst     = plan.Place{Space: plan.Dst}
	nowhere = plan.Place{}
)

func (b *builder) host() []int      { return b.HostOf(b.rank) }
func (b *builder) localRank() int   { return b.Index(b.rank) }
func (b *builder) sharesHost() bool { return len(b.host()) > 1 }
func (b *builder) isRoot() bool     { return b.rank == int(b.Root) }

// localPeers returns the local ranks of the others on this host.
func (b *builder) localPeers() []int { return others(b.localRank(), len(b.host())) }

// others lists 0 to n-1 without self. It starts after self, so that the ranks do not all turn to the same peer first.
func others(self, n int) []int {
	list := make([]int, n-1)
	for i := range list {
		list[i] = (self + 1 + i) % n
	}
	return list
}

// rotated lists 0 to n-1, starting with first.
func rotated(first, n int) []int { return append([]int{first}, others(first, n)...) }

// localLeader returns the rank that acts for a host on shard i of the data. A host's ranks take the shards in turn,
// starting with the root if the host has it.
func (b *builder) localLeader(host []int, i int) int {
	if root := int(b.Root); b.Kind.Rooted() && b.HostOf(root)[0] == host[0] {
		i += b.Index(root)
	}
	return host[i%len(host)]
}

// useStaging declares that each slot of the staging buffer holds size bytes. A rank that will publish claims its slot.
func (b *builder) useStaging(size int, publishes bool) {
	b.plan.UsesStaging = true
	b.slotSize = size
	if publishes && !b.onDevice {
		b.add(plan.Step{Action: plan.Claim})
	}
}

// slot returns the start of what the local rank owner publishes in a phase. A tiny payload lies beside the phase's flag.
// Otherwise both phases use the same memory.
func (b *builder) slot(owner, phase int) plan.Place {
	if b.slotSize <= plan.InlineSize && !b.onDevice {
		return plan.Place{Space: plan.Inline, Owner: owner, Phase: phase}
	}
	return plan.Place{Space: plan.Slot, Owner: owner}
}

// ownSlot returns the start of what this rank publishes in a phase.
func (b *builder) ownSlot(phase int) plan.Place { return b.slot(b.localRank(), phase) }

// hostInputs lists the original data of this host's ranks as the inputs of a reduction. This rank's data is at own,
// and that of the others is at offset in their slots. In a zero-copy plan it is at the same place in their sources.
func (b *builder) hostInputs(own plan.Place, offset int) []plan.Input {
	inputs := make([]plan.Input, len(b.host()))
	for i, rank := range b.host() {
		inputs[i] = plan.Input{Place: b.slot(i, 0).Plus(offset), Ranks: 1, Origin: rank}
		if b.plan.ZeroCopy {
			inputs[i].Place = plan.Place{Space: plan.MappedSrc, Owner: i, Offset: own.Offset}
		}
	}
	inputs[b.localRank()].Place = own
	return inputs
}

// readsResultsInPlace reports whether the ranks of a host copy the result of a reduction from its local leaders' destinations.
func (b *builder) readsResultsInPlace() bool { return b.plan.ZeroCopy && b.Kind == operation.AllReduce }

// scratch allocates private memory for a piece.
func (b *builder) scratch(p piece) plan.Place {
	at := roundUp(b.plan.Scratch, b.alignment(p.Width))
	b.plan.Scratch = at + p.Width
	return plan.Place{Space: plan.Scratch, Offset: at}
}

// reserve makes room for about that many steps. Among many ranks, growing the list by degrees would take most of the
// time of planning.
func (b *builder) reserve(steps int) { b.plan.Steps = slices.Grow(b.plan.Steps, steps+8) }

// add appends a step to the current stage.
func (b *builder) add(step plan.Step) {
	step.Lag = b.lag()
	b.plan.Steps = append(b.plan.Steps, step)
}

// copy copies a piece. If it continues the copy that was added last, the two become one step.
func (b *builder) copy(to, from plan.Place, p piece) {
	if p.Width == 0 || to == from {
		return
	}
	if n := len(b.plan.Steps); n > 0 {
		last := &b.plan.Steps[n-1]
		plainCopy := last.Action == plan.Copy && last.AlsoTo.Space == plan.Nowhere && last.Lag == b.lag()
		if plainCopy && last.Left-last.Width == p.Left && last.To.Plus(last.Width) == to && last.From.Plus(last.Width) == from {
			last.Width += p.Width
			return
		}
	}
	b.add(plan.Step{Action: plan.Copy, To: to, From: from, Extent: p.Extent, NonTemporal: b.nonTemporal && to.Space == plan.Dst})
}

// copyTwice copies a piece to two places, and reads it once.
func (b *builder) copyTwice(to, alsoTo, from plan.Place, p piece) {
	if p.Width > 0 {
		b.add(plan.Step{Action: plan.Copy, To: to, AlsoTo: alsoTo, From: from, Extent: p.Extent, NonTemporal: b.nonTemporal})
	}
}

// keepAndPublish copies a piece of the source to this rank's slot and to its final place, and publishes it. If the final
// place is in main memory or on a device, one pass makes both copies, so that the reading and the writing overlap.
func (b *builder) keepAndPublish(final, slot plan.Place, p piece) {
	if b.nonTemporal || b.onDevice {
		b.copyTwice(final, slot, src, p)
		b.publish(0)
		return
	}
	b.copy(slot, src, p)
	b.publish(0)
	b.copy(final, src, p)
}

// reduce combines inputs into to, and into the second destination alsoTo unless that is nowhere.
// The flag final says that no later step reads to, which allows non-temporal stores. In place they gain nothing, since the step has just read those lines.
func (b *builder) reduce(to, alsoTo plan.Place, inputs []plan.Input, p piece, final bool) {
	if p.Width == 0 {
		return
	}
	nonTemporal := b.nonTemporal && final && to.Space == plan.Dst && !b.InPlace
	b.add(plan.Step{Action: plan.Reduce, To: to, AlsoTo: alsoTo, Inputs: inputs, Extent: p.Extent, NonTemporal: nonTemporal})
}

// send starts to send a piece, and returns the transfer's number. The round ends only when all its transfers have.
func (b *builder) send(peer int, from plan.Place, p piece) int {
	if b.onDevice {
		from = b.sendable(from, p)
	}
	return b.transfer(plan.Step{Action: plan.Send, Peer: peer, From: from, Extent: p.Extent})
}

// recv starts to receive a piece, and returns the transfer's number.
func (b *builder) recv(peer int, to plan.Place, p piece) int {
	if b.onDevice {
		to = b.receivable(to, p)
	}
	return b.transfer(plan.Step{Action: plan.Recv, Peer: peer, To: to, Extent: p.Extent})
}

func (b *builder) transfer(step plan.Step) int {
	step.Transfer = b.plan.Transfers
	b.plan.Transfers++
	b.plan.Peers = append(b.plan.Peers, step.Peer)
	b.add(step)
	return step.Transfer
}

// wait waits until some transfers have ended.
func (b *builder) wait(transfers ...int) {
	if len(transfers) > 0 {
		b.add(plan.Step{Action: plan.Wait, List: transfers})
	}
	if b.onDevice {
		b.deliver(transfers)
	}
}

// publish tells the host's other ranks that this rank's data for a phase is in its slot.
func (b *builder) publish(phase int) {
	if !b.onDevice {
		b.add(plan.Step{Action: plan.Publish, Phase: phase})
	}
}

// await waits until some local ranks have published a phase.
func (b *builder) await(phase int, owners ...int) {
	switch {
	case len(owners) == 0:
	case b.onDevice:
		b.reachPhase(phase + 1)
	default:
		b.add(plan.Step{Action: plan.Await, Phase: phase, List: owners})
	}
}

// depth is the number of rounds that are in progress at once, if the plan has several. For a device plan it is an upper bound.
func (b *builder) depth() int {
	if b.onDevice {
		return b.lastStage*ticksPerStage + mostPhases + 1
	}
	return min(b.lastStage+1, plan.MaxDepth)
}

// inLockstep reports whether every rank awaits all the others in each round, so that none can get far ahead.
func (b *builder) inLockstep() bool {
	return b.plan.UsesStaging && len(b.Hosts) == 1 && !b.Kind.Rooted()
}

// finish puts the steps in their final order, and returns the plan.
func (b *builder) finish(algorithm string) *plan.Plan {
	p := b.plan
	p.Algorithm = algorithm
	p.SlotStride = 1
	if b.onDevice {
		b.arrangeTicks(&p)
	} else {
		b.arrangeStages(&p)
	}
	slices.Sort(p.Peers)
	p.Peers = slices.Compact(p.Peers)
	p.Scratch = roundUp(p.Scratch, cacheLine)
	return &p
}

// arrangeStages orders the steps of a plan for host memory by stage, and turns the stages into lags.
func (b *builder) arrangeStages(p *plan.Plan) {
	p.Depth = 1
	if p.Rounds > 1 {
		p.Depth = b.depth()
	}
	// A root needs all its slots to run ahead. Ranks in lockstep need only two, and with a large message the rest would
	// push the caller's buffers out of the cache.
	if b.inLockstep() && p.OneShot == nil && (p.Rounds > 1 || b.slotSize >= stagingChunk) {
		p.SlotStride = plan.Slots / 2
	}
	// Most plans are in order already. This loop copies no step, as slices.IsSortedFunc would.
	for i := 1; i < len(p.Steps); i++ {
		if p.Steps[i].Lag < p.Steps[i-1].Lag {
			slices.SortStableFunc(p.Steps, func(x, y plan.Step) int { return cmp.Compare(x.Lag, y.Lag) })
			break
		}
	}
	for i := range p.Steps {
		p.Steps[i].Lag = p.Steps[i].Lag * (p.Depth - 1) / max(b.lastStage, 1)
	}
}
