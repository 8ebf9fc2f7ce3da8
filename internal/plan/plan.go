// Package plan describes one rank's part in a collective, as plain data.
//
// A message is cut into chunks, and a plan lists the steps that move one chunk.
// Running them for one chunk is a round. So a plan's size, like the memory that
// it stages through, does not depend on the message's.
//
// Rounds overlap as in a software pipeline. Time passes in ticks; in tick t the
// steps run in order, each for round t-Lag, and then round t-Depth+1 retires:
// its transfers are waited for, and its scratch space and slot are given up.
package plan

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// The staging memory that a plan may count on.
const (
	Slots           = transport.Slots      // rounds that can be on the board at once
	SlotSize        = transport.SlotSize   // bytes that a rank can publish in a round
	Phases          = transport.Phases     // times that it can publish in a round
	InlineSize      = transport.InlineSize // bytes that ride with a phase's flag
	NonTemporalFrom = 8 << 20              // bytes of a result that would only flush the last-level cache
	ScratchSize     = 2 << 20              // private bytes, for all rounds in progress
	MaxDepth        = 4
)

// Space is a kind of memory.
type Space uint8

// The spaces. Each round moves on by one stride in Src and Dst, and has its own part of the others.
const (
	Nowhere Space = iota
	Src
	Dst
	Scratch
	Slot   // on the board
	Inline // on the board, with a flag
)

// Place is where a step reads or writes.
type Place struct {
	Space  Space
	Phase  int // of an Inline place
	Owner  int // of a board place: a rank's index within the host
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
	Copy    Action = iota + 1 // From → To, and Echo if there is one
	Reduce                    // Inputs → To, and Echo if there is one
	Send                      // start Transfer: From → Peer
	Recv                      // start Transfer: Peer → To
	Wait                      // for the transfers in List
	Claim                     // wait until this rank's slot is free
	Publish                   // Phase
	Await                     // Phase, from the ranks of this host in List
)

// Step is one action. A transfer with no bytes takes place in round 0, since it
// still carries the call, and is left out of later rounds.
type Step struct {
	Action      Action
	NonTemporal bool // To is final and large, and should bypass the cache
	Lag         int
	Extent
	From, To, AlsoTo Place
	Inputs           []Input
	Peer             int
	Transfer         int
	Phase            int
	List             []int
}

// Plan is what one rank does in one collective. Messages between two ranks
// match in the order that they are started.
type Plan struct {
	Algorithm   string
	Steps       []Step
	Rounds      int   // at least 1
	Stride      int   // bytes in a chunk
	Depth       int   // rounds in progress at once; more than any Lag
	Transfers   int   // per round
	Scratch     int   // bytes per round
	UsesStaging bool  // the plan uses the board, on every rank of the host
	SlotStride  int   // rounds of the board to each of the plan's; a power of two. Above 1, it cycles through fewer slots
	Peers       []int // ranks that it needs links to
	// OneShot marks one round in which ranks publish their whole source, await those that they need,
	// and reduce or copy their block of each.
	OneShot bool
}

// Size returns the number of bytes that a step handles in a round.
func (p *Plan) Size(s *Step, round int) int { return max(0, min(s.Width, s.Left-round*p.Stride)) }

// StagingRound turns a round of a plan that begins at base into a round of the board. All but the first are
// multiples of the pitch, which keeps to the same slots. Ranks whose calls differ still meet in the first, and see so.
func (p *Plan) StagingRound(base uint64, round int) uint64 {
	pitch := uint64(p.SlotStride)
	return max(base, base&^(pitch-1)+uint64(round)*pitch)
}

// Published returns how many bytes each of some ranks publishes in an Exchange: all of its source.
func Published(c *operation.Call, ranks int) int {
	if c.Kind == operation.ReduceScatter || c.Kind == operation.AllToAll {
		return ranks * int(c.Count) * c.Type.Size()
	}
	return int(c.Count) * c.Type.Size()
}

// Roles says whether a rank publishes in an Exchange, and whether it gets a result.
func Roles(c *operation.Call, rank int) (gives, takes bool) {
	switch root := int(c.Root) == rank; c.Kind {
	case operation.Broadcast:
		return root, true
	case operation.Reduce:
		return !root, root
	}
	return true, true
}
