package algo

import (
	"fmt"
	"testing"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// BenchmarkPlanning plans for rank 0, which is the root, in the largest communicator.
func BenchmarkPlanning(b *testing.B) {
	for _, perHost := range []int{1, 8} {
		labels := topo.AllRanks(topo.MaxRanks)
		for rank := range labels {
			labels[rank] /= perHost
		}
		planner := NewPlanner(topo.New(labels, 1), 0, Tuning{})
		for _, kind := range append([]operation.Kind{operation.Gather}, mainKinds...) {
			for _, count := range []int64{1, 1 << 24} {
				shape := float32Sum(kind, count)
				b.Run(fmt.Sprintf("%v of %d with %d a host", kind, count, perHost), func(b *testing.B) {
					for b.Loop() {
						planner.Plan(shape)
					}
				})
			}
		}
	}
}
