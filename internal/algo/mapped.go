package algo

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
)

// The "mapped" algorithm is for ranks that all share one GPU. Processes take turns on a GPU, so one rank, the launcher,
// maps the buffers of the others and does the whole collective for them. Each byte is then read once and written once.
//
// A rank whose buffers cannot be mapped copies them through its window, chunk by chunk. The first such rank is the
// launcher, since it needs no mapping of its own buffers, and since only such a rank expects to work for many ticks.

// Member is what the mapped algorithm knows of one rank's call.
type Member struct {
	Shape  *operation.Shape
	Mapped bool // the launcher can use the rank's buffers in place
}

// OverwritesUnread reports whether a rank's results would overwrite parts of its source that others have yet to get.
// Its buffers then cannot be used in place, even if they can be mapped.
func OverwritesUnread(shape *operation.Shape, ranks int) bool {
	dstRole, srcRole := shape.Kind.Roles(true)
	return ranks > 1 && shape.InPlace && dstRole == operation.Blocked && srcRole == operation.Blocked
}

// Launcher returns the rank that does the work of a mapped collective.
func Launcher(members []Member) int {
	return max(slices.IndexFunc(members, func(m Member) bool { return !m.Mapped }), 0)
}

// mappedBuffer is a source or a destination as the launcher reaches it.
type mappedBuffer struct {
	blocks  []block    // by peer
	blocked bool       // each peer has a block of its own
	place   plan.Place // the start of the buffer, or of its part of its rank's slot
}

func (m *mappedBuffer) inWindow() bool { return m.place.Space == plan.Slot }

// at returns the place of the block for a peer.
func (m *mappedBuffer) at(peer, stride int) plan.Place {
	switch {
	case !m.inWindow():
		return m.place.Plus(m.blocks[peer].start)
	case m.blocked:
		return m.place.Plus(peer * stride)
	}
	return m.place
}

// distinct returns the blocks of the buffer, each once.
func (m *mappedBuffer) distinct() []block {
	if m.blocked {
		return m.blocks
	}
	return m.blocks[:1]
}

func mapped(b *builder, members []Member) {
	launcher := Launcher(members)
	sources, destinations := make([]mappedBuffer, b.Size()), make([]mappedBuffer, b.Size())
	dstRole, srcRole := b.Kind.Roles(true)
	largest := 0
	for rank, m := range members {
		from, to := &sources[rank], &destinations[rank]
		from.blocks, to.blocks = b.blocksBySide(m.Shape, rank)
		from.blocked, to.blocked = srcRole == operation.Blocked, dstRole == operation.Blocked
		largest = max(largest, largestOf(from.blocks), largestOf(to.blocks))
	}
	// The chunk does not depend on which ranks are mapped, so a rank knows the most ticks that it can need.
	srcBlocks := len(sources[0].distinct())
	stride := b.largestChunk(b.limits.slot / (srcBlocks + len(destinations[0].distinct())))
	usesWindows := false
	for rank, m := range members {
		from, to := &sources[rank], &destinations[rank]
		switch {
		case rank == launcher:
			from.place, to.place = src, dst
			if OverwritesUnread(m.Shape, b.Size()) {
				from.place = plan.Place{Space: plan.Slot, Owner: rank}
			}
		case m.Mapped:
			from.place, to.place = plan.Place{Space: plan.MappedSrc, Owner: rank}, plan.Place{Space: plan.MappedDst, Owner: rank}
		default:
			from.place = plan.Place{Space: plan.Slot, Owner: rank}
			to.place = from.place.Plus(srcBlocks * stride)
		}
		usesWindows = usesWindows || from.inWindow()
	}

	b.useStaging(stride, true)
	if usesWindows {
		b.setStride(largest, stride)
		b.copyThroughWindow(&sources[b.rank], src)
		b.reachPhase(1)
	} else {
		b.setStride(largest, largest)
	}
	switch {
	case b.rank != launcher:
	case b.Kind.Reduces():
		b.reduceMapped(sources, destinations)
	default:
		b.copyMapped(sources, destinations)
	}
	b.reachPhase(b.phase + 1)
	b.copyThroughWindow(&destinations[b.rank], dst)
}

// copyThroughWindow copies this rank's source into its slot, or its destination out of that, if the launcher expects it there.
func (b *builder) copyThroughWindow(m *mappedBuffer, buffer plan.Place) {
	if !m.inWindow() {
		return
	}
	for peer, block := range m.distinct() {
		to, from := m.at(peer, b.plan.Stride), buffer.Plus(block.start)
		if buffer == dst {
			to, from = from, to
		}
		b.copy(to, from, b.chunkOf(block.size))
	}
}

// reduceMapped reduces each block of the sources once, into every destination that gets it.
func (b *builder) reduceMapped(sources, destinations []mappedBuffer) {
	for peer, block := range sources[0].distinct() {
		step := plan.Step{Action: plan.Reduce, Extent: b.chunkOf(block.size).Extent}
		for rank := range sources {
			step.Inputs = append(step.Inputs, plan.Input{Place: sources[rank].at(peer, b.plan.Stride), Ranks: 1, Origin: rank})
		}
		b.addForReceivers(step, 0, peer, sources[0].blocked, destinations)
	}
}

// copyMapped reads each block of each source once, and copies it to every destination that gets it.
func (b *builder) copyMapped(sources, destinations []mappedBuffer) {
	for rank := range sources {
		from := &sources[rank]
		for peer, block := range from.distinct() {
			step := plan.Step{Action: plan.Copy, From: from.at(peer, b.plan.Stride), Extent: b.chunkOf(block.size).Extent}
			b.addForReceivers(step, rank, peer, from.blocked, destinations)
		}
	}
}

// addForReceivers adds a step that writes a sender's block to its receivers: to one peer if the source is blocked, and otherwise to all.
func (b *builder) addForReceivers(step plan.Step, sender, peer int, blocked bool, destinations []mappedBuffer) {
	var outputs []plan.Place
	for rank := range destinations {
		if (!blocked || rank == peer) && b.flows(sender, rank) {
			outputs = append(outputs, destinations[rank].at(sender, b.plan.Stride))
		}
	}
	if step.Width > 0 && len(outputs) > 0 {
		step.To, step.MoreTo = outputs[0], outputs[1:]
		b.add(step)
	}
}
