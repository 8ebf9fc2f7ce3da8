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

// Plan returns this rank's plan for a valid collective on host memory.
//
// If some ranks lack a GPU, their host buffers must be able to meet the device buffers of the others. All ranks then
// use the device plan that needs no windows, which a CPU can run too.
func (p *Planner) Plan(shape *operation.Shape) *plan.Plan {
	if p.tuning.SomeLackGPUs && shape.Kind.MovesData() {
		return p.PlanOnDevice(shape, DeviceCall{})
	}
	b := p.newBuilder(shape)
	b.plan.Offer = b.offer()
	return p.build(b)
}

// PlanZeroCopy returns this rank's plan for a collective on host memory, for which all the ranks of its host have made their offers.
func (p *Planner) PlanZeroCopy(shape *operation.Shape, anyInPlace bool) *plan.Plan {
	b := p.newBuilder(shape)
	b.plan.ZeroCopy = true
	chosen := p.selectZeroCopy(b, anyInPlace)
	chosen.build(b)
	return b.finish(chosen.name)
}

// DeviceCall is what a device plan depends on, apart from its shape.
type DeviceCall struct {
	// Windows says that on every host the GPUs can map each other's windows. Otherwise each rank acts as a host of its own.
	Windows bool
	// LargestOnHost is the largest block that a rank of this host has, in bytes. Only a pairwise call with Windows needs it.
	LargestOnHost int
}

// PlanOnDevice returns this rank's plan for a valid collective on device memory.
func (p *Planner) PlanOnDevice(shape *operation.Shape, call DeviceCall) *plan.Plan {
	b := p.newDeviceBuilder(shape)
	b.largestOnHost = call.LargestOnHost
	if !call.Windows {
		b.Topology = p.flat
	}
	return p.build(b)
}

// PlanMapped returns this rank's plan for a valid collective among ranks that all share one GPU. There is a member for each.
// The call must neither round to blocks nor have error feedback.
func (p *Planner) PlanMapped(members []Member) *plan.Plan {
	b := p.newDeviceBuilder(members[p.rank].Shape)
	mapped(b, members)
	return b.finish("mapped")
}

// WithinHost returns the planner of the same rank for collectives among the ranks of its host alone.
// Its plans use only the staging buffer, which numbers ranks as that planner does.
func (p *Planner) WithinHost() *Planner {
	host := topo.New(make([]int, len(p.topology.HostOf(p.rank))), p.topology.RanksPerCore)
	return NewPlanner(host, p.topology.Index(p.rank), Tuning{})
}

func (p *Planner) build(b *builder) *plan.Plan {
	chosen := p.selectAlgorithm(b)
	chosen.build(b)
	if b.Feedback && !b.quantizes {
		b.clearSource()
	}
	return b.finish(chosen.name)
}

func (p *Planner) newDeviceBuilder(shape *operation.Shape) *builder {
	b := p.newBuilder(shape)
	b.deviceState = deviceState{onDevice: true, outgoing: make(map[ringKey]plan.Place), incoming: make(map[int]plan.Step)}
	b.limits = deviceLimits
	if p.tuning.SomeLackGPUs {
		b.limits.scratch = plan.ScratchSize
	}
	return b
}

func (p *Planner) newBuilder(shape *operation.Shape) *builder {
	b := &builder{Topology: p.topology, Shape: shape, rank: p.rank, chunkLimit: p.tuning.ChunkSize, limits: hostLimits}
	// An integer average, like a reproducible result, must be made in one step from the original inputs.
	integerAverage := shape.Op == reduce.Avg && !shape.Type.IsFloat()
	b.reducesOnce = shape.Kind.Reduces() && (p.tuning.Reproducible || integerAverage)
	b.quantizes = p.Quantizes(shape)
	if b.reducesOnce && (len(b.Hosts) > 1 || b.quantizes) {
		b.Topology = p.flat
	}
	return b
}

// Quantizes reports whether a call rounds anything to blocks. On a lone host it does not, unless its result must be
// the same as on any other layout.
func (p *Planner) Quantizes(shape *operation.Shape) bool {
	return shape.Bits != 0 && (len(p.topology.Hosts) > 1 || p.tuning.Reproducible && p.topology.Size() > 1)
}
