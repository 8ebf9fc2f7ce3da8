package plan

import (
	"github.com/tutti-ccl/tutti/internal/quant"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// The memory that a plan may count on.
const (
	Slots       = transport.Slots      // rounds that can be in the staging buffer at once
	SlotSize    = transport.SlotSize   // bytes that a rank can publish in a round
	Phases      = transport.Phases     // times that a rank can publish in a round
	InlineSize  = transport.InlineSize // bytes that travel with the flag of a phase
	ScratchSize = 2 << 20              // private bytes, for all the rounds in progress
	MaxDepth    = 4                    // rounds in progress at once
)

// NonTemporalFrom is the size from which a result is stored past the cache. It would only flush the last level.
const NonTemporalFrom = 8 << 20

// Space is a kind of memory.
type Space uint8

// The spaces. Each round moves on by one stride in a source or a destination, and has its own part of the others.
const (
	Nowhere Space = iota
	Src
	Dst
	Scratch   // private memory, which in a device plan is the ring
	Slot      // in the staging buffer, or in a device plan in a window
	Inline    // in the staging buffer, beside a flag
	MappedSrc // the source of another rank of the host
	MappedDst // the destination of such a rank
)

// Place is where a step reads or writes.
type Place struct {
	Space  Space
	Packed bool // it holds quantised blocks; see quantized.go
	Phase  int  // of an Inline place
	Owner  int  // of a place that may be another rank's: that rank's index within the host
	Offset int
}

// Plus returns the place that is offset bytes further on.
func (p Place) Plus(offset int) Place {
	p.Offset += offset
	return p
}

// Extent is how many bytes a step handles: Width in each round, until the data ends.
type Extent struct {
	Width int
	Left  int // bytes from the step's start in round 0 to the end of the data
}

// Input is one operand of a reduction.
type Input struct {
	Place
	Ranks  int // how many ranks' data it stands for
	Origin int // the rank whose untouched data it is, or Partial
}

// Partial is the Origin of an input that has been through a reduction.
const Partial = -1

// Action is what a step does.
type Action uint8

// The actions. Only Wait, Claim and Await can block.
const (
	Copy    Action = iota + 1 // From → To, and to AlsoTo unless that is Nowhere
	Reduce                    // Inputs → To, and to AlsoTo unless that is Nowhere
	Send                      // start Transfer: From → Peer
	Recv                      // start Transfer: Peer → To
	Wait                      // for the transfers in List
	Claim                     // wait until this rank's slot is free
	Publish                   // Phase
	Await                     // Phase, from the ranks of this host in List
	Pack                      // the sum of Inputs → To, which is packed; what the rounding lost → Residual, unless that is Nowhere
	Unpack                    // the sum of Inputs, which are packed → To, and to AlsoTo unless that is Nowhere
	Clear                     // zeros → To
)

// Step is one action. A transfer with no bytes takes place in round 0, since it
// still carries the call signature, and is left out of later rounds.
type Step struct {
	Action      Action
	NonTemporal bool // To is final and large, and should bypass the cache
	Lag         int  // the step works on the round that began this many ticks ago
	Extent
	From, To, AlsoTo Place
	MoreTo           []Place // further outputs, which only a device plan can have
	Residual         Place   // in the source; a Pack of packed inputs adds to it, and any other overwrites it
	Inputs           []Input
	Peer             int
	Transfer         int
	Phase            int
	List             []int
}

// Plan is what one rank does in one collective. Messages between two ranks match in the order in which they start.
type Plan struct {
	Algorithm   string
	Steps       []Step
	Rounds      int   // at least 1
	Stride      int   // bytes in a chunk
	Depth       int   // rounds in progress at once; more than any Lag
	Transfers   int   // in each round
	Scratch     int   // bytes in each round
	UsesStaging bool  // the plan uses the slots, as it then does on every rank of the host
	SlotStride  int   // a power of two; above 1, the plan cycles through fewer slots. See StagingRound
	Peers       []int // the ranks to which the plan needs links

	// Bits is 0 unless the plan has packed places. ElementSize is then the size of an element that is not packed.
	Bits        quant.Bits
	ElementSize int

	// Offer is nil, on all the ranks of the host, unless the call has a zero-copy plan too. ZeroCopy says that this is that plan.
	Offer    *Offer
	ZeroCopy bool

	// OnDevice says that this is a device plan. Its tasks are the steps from FirstTask up to EndTask.
	OnDevice           bool
	FirstTask, EndTask int

	// OneShot is nil unless it describes all that Steps do.
	OneShot *OneShot
}

// OneShot describes a plan of one round on one host, in which a rank may publish its whole source, awaits a range of
// ranks, and reduces or copies one block from each. The engine's fast path runs it without reading the steps.
type OneShot struct {
	Publishes bool // this rank publishes its source
	Size      int  // bytes in the source of each rank that publishes

	First, End    int  // the result comes from ranks First to End-1, of which this rank may be one
	Offset, Block int  // it is made of the Block bytes at Offset in each of their sources
	Reduces       bool // those blocks are reduced to one, and are otherwise laid end to end

	// Symmetric says that every rank publishes and awaits all the others, so none can finish before all have begun.
	Symmetric bool
	// AwaitsAll says that this rank awaits all the others, and so learns that they have finished every earlier round.
	AwaitsAll bool
}

// Size returns the number of bytes that a step handles in a round.
func (p *Plan) Size(s *Step, round int) int { return max(0, min(s.Width, s.Left-round*p.Stride)) }

// StagingRound turns a round of a plan that begins at base into a round of the staging buffer. All but the first are
// multiples of SlotStride, and so keep to the same slots. Ranks whose calls differ still meet in the first, and notice.
func (p *Plan) StagingRound(base uint64, round int) uint64 {
	stride := uint64(p.SlotStride)
	return max(base, base&^(stride-1)+uint64(round)*stride)
}
