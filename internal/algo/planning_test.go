package algo

import (
	"fmt"
	"testing"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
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
		for _, kind := range []operation.Kind{operation.AllReduce, operation.Broadcast, operation.AllGather, operation.ReduceScatter, operation.AllToAll, operation.Gather} {
			for _, count := range []int64{1, 1 << 24} {
				shape := operation.Shape{Call: operation.Call{Kind: kind, Type: elem.Float32, Op: reduce.Sum, Count: count}}
				b.Run(fmt.Sprintf("%v of %d with %d a host", kind, count, perHost), func(b *testing.B) {
					for b.Loop() {
						planner.Plan(&shape)
					}
				})
			}
		}
	}
}
