// Package algo turns a call and a topology into one rank's plan.
//
// Every choice here follows from what all ranks share, in integer arithmetic,
// so ranks that make the same call always get plans that fit together.
package algo

import (
	"cmp"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// Names lists the algorithms.
var Names = []string{"direct", "tree", "slices", "grid", "chain"}

// algorithm is one way to do a collective.
type algorithm struct {
	name  string
	suits func(*builder) bool        // nil if it can do any call
	cost  func(*builder) nanoseconds // nil if it is the only way
	build func(*builder)
}

// Planner makes the plans of one rank.
type Planner struct {
	topology, flat *topo.Topology
	rank           int
	tuning         Tuning
}

// NewPlanner returns the planner of a rank.
func NewPlanner(topology *topo.Topology, rank int, tuning Tuning) *Planner {
	flat := topo.New(topo.AllRanks(topology.Size()), topology.RanksPerCore)
	return &Planner{topology: modelled(topology), flat: modelled(flat), rank: rank, tuning: tuning}
}

// modelled returns a topology as the cost model sees it. Among many hosts the algorithms differ in their order of
// rounding, and the bits of a result must not depend on the cores at hand, so the model ignores oversubscription there.
func modelled(topology *topo.Topology) *topo.Topology {
	t := *topology
	if len(t.Hosts) > narrowLevel {
		t.RanksPerCore = 1
	}
	return &t
}

func (p *Planner) builderFor(shape *operation.Shape) *builder {
	b := &builder{Topology: p.topology, Shape: shape, rank: p.rank, chunkLimit: p.tuning.ChunkSize}
	// An integer average, like a reproducible result, must be made in one step from the original inputs.
	b.oneLevel = shape.Kind.Reduces() && (p.tuning.Reproducible || shape.Op == reduce.Avg && !shape.Type.IsFloat())
	if b.oneLevel && len(b.Hosts) > 1 {
		b.Topology = p.flat
	}
	return b
}

// Plan returns the cheapest plan for a valid collective.
func (p *Planner) Plan(shape *operation.Shape) *plan.Plan {
	b := p.builderFor(shape)
	forced := p.tuning.Algorithm
	if p.tuning.SingleCopy && forced == "" && b.gainsFromSingleCopy() {
		b.Topology, forced, b.chunkLimit = p.flat, "direct", cmp.Or(b.chunkLimit, linkChunk)
	}
	chosen := choose(b, algorithmsFor(shape.Kind), forced)
	if b.exchanges() && (forced == "" || forced == "direct") {
		chosen = algorithm{name: "direct", build: exchange}
	}
	chosen.build(b)
	return b.finish(chosen.name)
}

func algorithmsFor(kind operation.Kind) []algorithm {
	only := func(build func(*builder)) []algorithm { return []algorithm{{name: "direct", build: build}} }
	switch kind {
	case operation.Barrier, operation.AllReduce, operation.Reduce:
		return reductions
	case operation.Agree:
		return only(func(b *builder) { b.setStride(0, 0) })
	case operation.Broadcast:
		return broadcasts
	case operation.AllGather, operation.AllGatherV:
		return allGathers
	case operation.ReduceScatter, operation.ReduceScatterV:
		return reduceScatters
	case operation.Gather, operation.GatherV:
		return only(gather)
	case operation.Scatter, operation.ScatterV:
		return only(scatter)
	default:
		return only(allToAll)
	}
}

// choose returns the forced algorithm or the cheapest, of those that suit. The first always does.
func choose(b *builder, candidates []algorithm, forced string) algorithm {
	best := candidates[0]
	if best.name == forced {
		return best
	}
	for _, a := range candidates[1:] {
		switch {
		case a.suits != nil && !a.suits(b):
		case a.name == forced:
			return a
		case a.cost(b) < best.cost(b):
			best = a
		}
	}
	return best
}
