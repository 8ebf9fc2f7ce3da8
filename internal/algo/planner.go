package algo

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// Planner makes the plans of one rank.
type Planner struct {
	topology *topo.Topology
	flat     *topo.Topology // has each rank on a host of its own, for plans that must not use the staging buffer
	rank     int
	tuning   Tuning
}

// NewPlanner returns the planner of a rank.
func NewPlanner(topology *topo.Topology, rank int, tuning Tuning) *Planner {
	flat := topo.New(topo.AllRanks(topology.Size()), topology.RanksPerCore)
	return &Planner{topology: asModelled(topology), flat: asModelled(flat), rank: rank, tuning: tuning}
}

// asModelled returns a topology as the cost model sees it. Among more hosts than one level of a tree combines, the
// algorithms round in different orders. The bits of a result must not depend on the cores at hand, so the model
// ignores oversubscription there.
func asModelled(topology *topo.Topology) *topo.Topology {
	t := *topology
	if len(t.Hosts) > treeRadix {
		t.RanksPerCore = 1
	}
	return &t
}

// Plan returns this rank's plan for a valid collective.
func (p *Planner) Plan(shape *operation.Shape) *plan.Plan {
	b := p.newBuilder(shape)
	chosen := p.selectAlgorithm(b)
	chosen.build(b)
	return b.finish(chosen.name)
}

func (p *Planner) newBuilder(shape *operation.Shape) *builder {
	b := &builder{Topology: p.topology, Shape: shape, rank: p.rank, chunkLimit: p.tuning.ChunkSize}
	// An integer average, like a reproducible result, must be made in one step from the original inputs.
	integerAverage := shape.Op == reduce.Avg && !shape.Type.IsFloat()
	b.reducesOnce = shape.Kind.Reduces() && (p.tuning.Reproducible || integerAverage)
	if b.reducesOnce && len(b.Hosts) > 1 {
		b.Topology = p.flat
	}
	return b
}
