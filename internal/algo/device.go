package algo

import (
	"cmp"
	"slices"

	"github.com/tutti-ccl/tutti/internal/plan"
)

// This file has what a builder does differently for a device plan, whose rules are in plan/device.go. The algorithms
// are the same for all memory, and say the same things: publish, await, send, receive and wait.
//
// To await a phase is to go on in a later tick, since the lockstep of the host then does the rest. Data that is sent or
// received anywhere but in the scratch space is copied through that, because the network reaches only pinned memory.

// limits are the sizes of the memory that a plan goes through, and of the chunks that suit it.
type limits struct {
	slot, scratch int
	stagingChunk  int // for data that only passes through the slots
	linkChunk     int // for one message
}

var (
	hostLimits = limits{slot: plan.SlotSize, scratch: plan.ScratchSize, stagingChunk: stagingChunk, linkChunk: linkChunk}
	// A device gains nothing from small chunks, and each tick costs it a barrier. Its messages are only as small as it takes
	// for the copies to and from the ring to overlap with the network.
	deviceLimits = limits{slot: plan.WindowSlotSize, scratch: plan.RingSize, stagingChunk: plan.WindowSlotSize, linkChunk: 2 << 20}
)

// deviceState is the part of a builder that only device plans use.
type deviceState struct {
	onDevice  bool
	phase     int // the ticks by which awaits have delayed the steps that are being added
	lastPhase int // must be the same on all the ranks of a host

	outgoing map[ringKey]plan.Place // where each piece that has been sent lies in the ring
	incoming map[int]plan.Step      // by transfer, the copy out of the ring that follows its wait
}

// ringKey identifies a piece that is sent.
type ringKey struct {
	from plan.Place
	plan.Extent
}

const (
	// ticksPerStage applies to a device plan of several rounds. A message then travels during the tasks of one whole
	// tick, and the GPU and the network work at the same time.
	ticksPerStage = 2
	// mostPhases is the most barriers that any algorithm takes a host through.
	mostPhases = 3
)

// lag returns the Lag of the steps that are being added. For host memory that is their stage, which finish converts.
func (b *builder) lag() int { return b.lagOf(b.stage, b.phase) }

func (b *builder) lagOf(stage, phase int) int {
	if b.onDevice && b.plan.Rounds > 1 {
		stage *= ticksPerStage
	}
	return stage + phase
}

// reachPhase delays the steps that follow until the host has been through that many barriers.
func (b *builder) reachPhase(phase int) {
	b.phase = phase
	b.lastPhase = max(b.lastPhase, phase)
}

// sendable returns a place in the ring that holds a piece. The piece is copied there once, however many peers get it.
func (b *builder) sendable(from plan.Place, p piece) plan.Place {
	if from.Space == plan.Scratch {
		return from
	}
	key := ringKey{from, p.Extent}
	inRing, copied := b.outgoing[key]
	if !copied {
		inRing = b.scratch(p)
		b.copy(inRing, from, p)
		b.outgoing[key] = inRing
	}
	return inRing
}

// receivable returns the place in the ring at which the next transfer is to receive a piece.
func (b *builder) receivable(to plan.Place, p piece) plan.Place {
	if to.Space == plan.Scratch {
		return to
	}
	inRing := b.scratch(p)
	b.incoming[b.plan.Transfers] = plan.Step{To: to, From: inRing, Extent: p.Extent}
	return inRing
}

// deliver copies what some transfers have received from the ring to where it belongs.
func (b *builder) deliver(transfers []int) {
	for _, transfer := range transfers {
		if step, inRing := b.incoming[transfer]; inRing {
			b.copy(step.To, step.From, piece{Extent: step.Extent})
		}
	}
}

// partOfTick says whether a step comes before the tasks of a tick, is one of them, or comes after them.
func partOfTick(s *plan.Step) int {
	switch s.Action {
	case plan.Recv, plan.Wait:
		return -1
	case plan.Send:
		return 1
	}
	return 0
}

// arrangeTicks puts the steps of a device plan in the order of a tick, and notes which are the tasks.
func (b *builder) arrangeTicks(p *plan.Plan) {
	p.OnDevice = true
	p.Depth = b.lagOf(b.lastStage, b.lastPhase) + 1
	slices.SortStableFunc(p.Steps, func(x, y plan.Step) int {
		return cmp.Or(cmp.Compare(partOfTick(&x), partOfTick(&y)), cmp.Compare(x.Lag, y.Lag))
	})
	for i := range p.Steps {
		switch partOfTick(&p.Steps[i]) {
		case -1:
			p.FirstTask, p.EndTask = i+1, i+1
		case 0:
			p.EndTask = i + 1
		}
	}
}

// mostLed returns the most of n shards that one rank leads, on any host.
func (b *builder) mostLed(shards int) int {
	fewestRanks := b.MaxLocalRanks()
	for _, host := range b.Hosts {
		fewestRanks = min(fewestRanks, len(host))
	}
	return divideUp(shards, fewestRanks)
}

// ringChunk returns the largest chunk of which each round in progress can keep that many copies in the ring.
// An eighth of the ring is kept back for pieces that round up.
func (b *builder) ringChunk(copies int) int { return b.limits.scratch / 8 * 7 / b.depth() / copies }
