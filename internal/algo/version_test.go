package algo

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// visible hashes what other ranks can see of a plan.
func visible(hash uint64, p *plan.Plan) uint64 {
	hash = operation.MixAll(hash, []int{p.Stride, p.Rounds, p.SlotStride})
	if p.OnDevice {
		hash = operation.MixAll(hash, []int{p.Depth})
	}
	for _, s := range p.Steps {
		switch {
		case s.Action == plan.Send, s.Action == plan.Recv, s.Action == plan.Publish:
			hash = operation.MixAll(hash, []int{int(s.Action), s.Peer, s.Phase, s.Width, s.Lag})
		case s.To.Space >= plan.Slot:
			hash = operation.MixAll(hash, []int{int(s.To.Space), s.To.Offset, s.Width})
		}
	}
	return hash
}

// Builds that plan differently must refuse each other at once, and not fail in some later call.
func TestPlansChangeOnlyWithTheWireVersion(t *testing.T) {
	recorded := map[int]uint64{9: 0x199a7468cb03181c}
	var hash uint64
	random := rand.New(rand.NewPCG(3, 0))
	for _, n := range []int{2, 4, 9, 70} {
		for _, topology := range append(layouts(n, random), topo.New(topo.AllRanks(n), 2), topo.New(make([]int, n), 2)) {
			for _, kind := range mainKinds {
				for count := int64(1); count <= 1<<24; count *= 4 {
					for _, singleCopy := range []bool{false, true} {
						shape := float32Sum(kind, count)
						hash = visible(hash, NewPlanner(topology, 1, Tuning{SingleCopy: singleCopy}).Plan(shape))
					}
					planner, shape := NewPlanner(topology, 1, Tuning{}), float32Sum(kind, count)
					if planner.Plan(shape).Offer != nil {
						hash = visible(visible(hash, planner.PlanZeroCopy(shape, false)), planner.PlanZeroCopy(shape, true))
					}
					if slices.Contains(quantizedKinds, kind) {
						shape.Bits = 4
						hash = visible(hash, planner.Plan(shape))
					}
					hash = visible(hash, NewPlanner(topology, 1, Tuning{}).PlanOnDevice(float32Sum(kind, count), DeviceCall{Windows: true}))
				}
			}
		}
	}
	if hash != recorded[wire.Version] {
		t.Errorf("the plans have changed: raise wire.Version from %d, and record %#x for it", wire.Version, hash)
	}
}
