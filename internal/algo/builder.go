package algo

import (
	"cmp"
	"slices"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/topo"
)

const (
	// boardChunk keeps what a rank copies twice in its second-level cache.
	boardChunk = 128 << 10
	// linkChunk makes a system call worth its cost.
	linkChunk = 512 << 10

	cacheLine = 64
)

// builder collects the steps of one plan.
//
// Each step belongs to a stage. What is sent in one stage is waited for in a
// later one, which gives it a tick to travel. Both ends of a message start it in
// the same stage, which keeps the messages on a link in one order.
type builder struct {
	*topo.Topology
	*operation.Shape
	rank       int
	chunkLimit int
	oneLevel   bool

	plan      plan.Plan
	stage     int // of the steps being added
	lastStage int // the same on every rank
	slotSize  int // bytes that a rank publishes in a round
	stream    bool
}

// piece is a part of a chunk.
type piece struct {
	start int // from the start of the chunk
	plan.Extent
}

// whole is the one piece of a plan that has one round.
func whole(size int) piece { return piece{Extent: plan.Extent{Width: size, Left: size}} }

// block is a part of a buffer, in bytes.
type block struct{ start, size int }

var (
	src = plan.Place{Space: plan.Src}
	dst = plan.Place{Space: plan.Dst}
)

func (b *builder) bytes() int   { return int(b.Count) * b.Type.Size() }
func (b *builder) host() []int  { return b.HostOf(b.rank) }
func (b *builder) index() int   { return b.Index(b.rank) }
func (b *builder) isRoot() bool { return b.rank == int(b.Root) }

// blocks returns each rank's block of a buffer, and the size of the largest.
func (b *builder) blocks(l operation.Layout) (blocks []block, largest int) {
	blocks = make([]block, b.Size())
	next := 0
	for rank := range blocks {
		size := b.bytes()
		if l.Counts != nil {
			size = l.Counts[rank] * b.Type.Size()
		}
		if l.Offsets != nil {
			next = l.Offsets[rank] * b.Type.Size()
		}
		blocks[rank], next, largest = block{next, size}, next+size, max(largest, size)
	}
	return blocks, largest
}

// grain is what a size of about that many bytes should be a multiple of.
func (b *builder) grain(size int) int {
	if size >= 16*cacheLine {
		return cacheLine
	}
	return b.Type.Size()
}

// largestChunk returns the stride that is nearest to limit without passing it.
func (b *builder) largestChunk(limit int) int {
	if b.chunkLimit > 0 {
		limit = min(limit, b.chunkLimit)
	}
	return max(limit-limit%b.grain(limit), b.Type.Size())
}

// flowChunk is for data that goes one way over the board, whose readers can only start once the first chunk is in.
func (b *builder) flowChunk() int { return min(max(b.bytes()/16, boardChunk/2), plan.SlotSize) }

// cut divides size bytes into rounds of equal length, at most limit.
func (b *builder) cut(size, limit int) {
	limit = b.largestChunk(limit)
	even := divideUp(size, max(1, divideUp(size, limit)))
	b.setStride(size, min(size, roundUp(even, b.grain(limit))))
}

func (b *builder) setStride(size, stride int) {
	b.plan.Stride, b.plan.Rounds = stride, max(1, divideUp(size, max(stride, 1)))
}

// chunkOf returns the piece that covers a round's share of size bytes.
func (b *builder) chunkOf(size int) piece {
	return piece{Extent: plan.Extent{Width: min(size, b.plan.Stride), Left: size}}
}

// part returns number i of n nearly equal parts of p.
func (b *builder) part(p piece, i, n int) piece {
	grain := b.grain(p.Width / n)
	edge := func(i int) int { return min(p.Width, divideUp(divideUp(p.Width, grain)*i, n)*grain) }
	from, to := edge(i), edge(i+1)
	return piece{start: p.start + from, Extent: plan.Extent{Width: to - from, Left: p.Left - from}}
}

// useBoard declares that a slot holds size bytes, and claims this rank's if it will publish.
func (b *builder) useBoard(size int, publishes bool) {
	b.plan.UsesStaging, b.slotSize = true, size
	if publishes {
		b.add(plan.Step{Action: plan.Claim})
	}
}

// slot returns the start of what the local rank owner publishes in a phase.
func (b *builder) slot(owner, phase int) plan.Place {
	if b.slotSize <= plan.InlineSize {
		return plan.Place{Space: plan.Inline, Owner: owner, Phase: phase}
	}
	return plan.Place{Space: plan.Slot, Owner: owner}
}

// scratch returns private room for a piece.
func (b *builder) scratch(p piece) plan.Place {
	at := roundUp(b.plan.Scratch, b.grain(p.Width))
	b.plan.Scratch = at + p.Width
	return plan.Place{Space: plan.Scratch, Offset: at}
}

// expect makes room for steps. Growing by degrees would take most of the time to plan for many ranks.
func (b *builder) expect(steps int) { b.plan.Steps = slices.Grow(b.plan.Steps, steps+8) }

func (b *builder) add(step plan.Step) {
	step.Lag = b.stage
	b.plan.Steps = append(b.plan.Steps, step)
}

func (b *builder) copy(to, from plan.Place, p piece) {
	if p.Width == 0 || to == from {
		return
	}
	if n := len(b.plan.Steps); n > 0 {
		last := &b.plan.Steps[n-1]
		if last.Action == plan.Copy && last.AlsoTo.Space == plan.Nowhere && last.Lag == b.stage && last.Left-last.Width == p.Left &&
			last.To.Plus(last.Width) == to && last.From.Plus(last.Width) == from {
			last.Width += p.Width
			return
		}
	}
	b.add(plan.Step{Action: plan.Copy, To: to, From: from, Extent: p.Extent, NonTemporal: b.stream && to.Space == plan.Dst})
}

// keepAndPublish copies a piece to this rank's slot, publishes it, and copies it to its final place. If that is in main
// memory both copies are made in one pass, so that its reading and its writing overlap.
func (b *builder) keepAndPublish(final, slot plan.Place, p piece) {
	if b.stream && p.Width > 0 {
		b.add(plan.Step{Action: plan.Copy, To: final, AlsoTo: slot, From: src, Extent: p.Extent, NonTemporal: true})
		b.publish(0)
		return
	}
	b.copy(slot, src, p)
	b.publish(0)
	b.copy(final, src, p)
}

// reduce combines inputs into to and echo. Final says that no later step reads to.
func (b *builder) reduce(to, echo plan.Place, inputs []plan.Input, p piece, final bool) {
	if p.Width > 0 {
		stream := b.stream && final && to.Space == plan.Dst
		b.add(plan.Step{Action: plan.Reduce, To: to, AlsoTo: echo, Inputs: inputs, Extent: p.Extent, NonTemporal: stream})
	}
}

func (b *builder) send(peer int, from plan.Place, p piece) int {
	return b.transfer(plan.Step{Action: plan.Send, Peer: peer, From: from, Extent: p.Extent})
}

func (b *builder) recv(peer int, to plan.Place, p piece) int {
	return b.transfer(plan.Step{Action: plan.Recv, Peer: peer, To: to, Extent: p.Extent})
}

func (b *builder) transfer(step plan.Step) int {
	step.Transfer = b.plan.Transfers
	b.plan.Transfers++
	b.plan.Peers = append(b.plan.Peers, step.Peer)
	b.add(step)
	return step.Transfer
}

func (b *builder) wait(transfers ...int) {
	if len(transfers) > 0 {
		b.add(plan.Step{Action: plan.Wait, List: transfers})
	}
}

func (b *builder) publish(phase int) { b.add(plan.Step{Action: plan.Publish, Phase: phase}) }

func (b *builder) await(phase int, owners ...int) {
	if len(owners) > 0 {
		b.add(plan.Step{Action: plan.Await, Phase: phase, List: owners})
	}
}

// others lists the members of a group of n but one, starting after it, so that
// ranks do not all turn to the same peer first.
func others(self, n int) []int {
	list := make([]int, n-1)
	for i := range list {
		list[i] = (self + 1 + i) % n
	}
	return list
}

// depth is how many rounds are in progress at once, if there are several.
func (b *builder) depth() int { return min(b.lastStage+1, plan.MaxDepth) }

// inStep reports whether every rank waits for all others on the board in each round, so that none can get far ahead.
func (b *builder) inStep() bool { return b.plan.UsesStaging && len(b.Hosts) == 1 && !b.Kind.Rooted() }

// finish orders the steps by stage, and turns stages into lags.
func (b *builder) finish(algorithm string) *plan.Plan {
	p := b.plan
	p.Algorithm, p.Depth, p.SlotStride = algorithm, 1, 1
	if p.Rounds > 1 {
		p.Depth = b.depth()
	}
	if b.inStep() && p.OneShot == nil && (p.Rounds > 1 || b.slotSize >= boardChunk) {
		p.SlotStride = plan.Slots / 2 // two slots are enough, and the rest would push the buffers out of the cache
	}
	for i := 1; i < len(p.Steps); i++ {
		if p.Steps[i].Lag < p.Steps[i-1].Lag {
			slices.SortStableFunc(p.Steps, func(x, y plan.Step) int { return cmp.Compare(x.Lag, y.Lag) })
		}
	}
	for i := range p.Steps {
		p.Steps[i].Lag = p.Steps[i].Lag * (p.Depth - 1) / max(b.lastStage, 1)
	}
	slices.Sort(p.Peers)
	p.Peers = slices.Compact(p.Peers)
	p.Scratch = roundUp(p.Scratch, cacheLine)
	return &p
}

func divideUp(a, b int) int { return (a + b - 1) / b }
func roundUp(a, b int) int  { return divideUp(a, b) * b }
