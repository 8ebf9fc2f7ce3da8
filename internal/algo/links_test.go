package algo

import (
	"fmt"
	"slices"
	"testing"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// This file is a model of the load on links. It counts the bytes in the real plans, and measures nothing.
//
// Each GPU has one link to its host's NVLink switch, and one network adapter of its own. The two directions of a link
// are separate. The switches are taken to be free of contention.

const gpusPerHost = 8

// linkLoads holds the bytes that leave and enter each rank over one kind of link.
type linkLoads struct{ out, in []int }

func newLinkLoads(ranks int) linkLoads { return linkLoads{make([]int, ranks), make([]int, ranks)} }

func (l linkLoads) add(from, to, bytes int) {
	l.out[from] += bytes
	l.in[to] += bytes
}

func (l linkLoads) busiest() int { return max(slices.Max(l.out), slices.Max(l.in)) }

// loadsOf adds up what all ranks' plans move. It also returns the local rank whose window each rank reads first.
func loadsOf(topology *topo.Topology, shape *operation.Shape) (nvlink, adapters linkLoads, firstRead []int) {
	nvlink, adapters = newLinkLoads(topology.Size()), newLinkLoads(topology.Size())
	firstRead = slices.Repeat([]int{-1}, topology.Size())
	for rank := range topology.Size() {
		p := NewPlanner(topology, rank, Tuning{}).PlanOnDevice(shape, DeviceCall{Windows: true})
		for i := range p.Steps {
			step, bytes := &p.Steps[i], 0
			for round := range p.Rounds {
				bytes += p.Size(step, round)
			}
			if step.Action == plan.Send {
				adapters.add(rank, step.Peer, bytes)
			}
			for place := range step.Sources {
				if place.Space != plan.Slot || place.Owner == topology.Index(rank) {
					continue
				}
				nvlink.add(topology.HostOf(rank)[place.Owner], rank, bytes)
				if firstRead[rank] < 0 && step.Action == plan.Copy {
					firstRead[rank] = place.Owner
				}
			}
		}
	}
	return nvlink, adapters, firstRead
}

// leastLoads returns what the busiest link of each kind must carry at least, in units of the size of the larger buffer.
//
// The bound for the adapters is what must leave or enter a host, spread evenly over them. The bound for NVLink is what must
// leave or enter a GPU, less what its adapter carries when the adapters have their least load.
func leastLoads(kind operation.Kind, hosts int) (nvlink, adapter float64) {
	foreign := func(n int) float64 { return float64(n-1) / float64(n) }
	var perGPU, perHost float64
	switch ranks := hosts * gpusPerHost; kind {
	case operation.AllReduce: // each element takes 2(n-1) transfers among n parties
		perGPU, perHost = 2*foreign(ranks), 2*foreign(hosts)
	case operation.AllGather, operation.ReduceScatter:
		perGPU, perHost = foreign(ranks), foreign(hosts)
	case operation.Broadcast:
		perGPU, perHost = 1, float64(min(hosts-1, 1))
	case operation.AllToAll:
		perGPU, perHost = foreign(ranks), gpusPerHost*foreign(hosts)
	}
	adapter = perHost / gpusPerHost
	return perGPU - adapter, adapter
}

func TestTheBusiestLinkCarriesLittleMoreThanItMust(t *testing.T) {
	const size, tolerance = 1 << 30, 1.15
	kinds := []operation.Kind{operation.AllReduce, operation.AllGather, operation.ReduceScatter, operation.Broadcast, operation.AllToAll}
	for _, hosts := range []int{1, 8} {
		for _, kind := range kinds {
			t.Run(fmt.Sprint(kind, " on ", hosts, " hosts"), func(t *testing.T) {
				topology, shape := cluster(hosts, gpusPerHost), float32Sum(kind, size/4)
				if dst, src := kind.Roles(true); dst == operation.Blocked || src == operation.Blocked {
					shape.Count /= int64(topology.Size())
				}
				nvlink, adapters, _ := loadsOf(topology, shape)
				leastNVLink, leastAdapter := leastLoads(kind, hosts)
				onNVLink, onAdapter := float64(nvlink.busiest())/size, float64(adapters.busiest())/size
				t.Logf("NVLink carries %.3f of the buffer for at least %.3f, and an adapter %.3f for at least %.3f",
					onNVLink, leastNVLink, onAdapter, leastAdapter)
				if onNVLink > tolerance*leastNVLink || onAdapter > tolerance*leastAdapter {
					t.Errorf("that is more than %v times the least", tolerance)
				}
				if onNVLink < 0.999*leastNVLink || onAdapter < 0.999*leastAdapter {
					t.Error("that is less than is possible, so the model is wrong")
				}
			})
		}
	}
}

func TestEachGPUStartsWithADifferentSource(t *testing.T) {
	for _, kind := range []operation.Kind{operation.AllReduce, operation.AllGather, operation.AllToAll} {
		_, _, firstRead := loadsOf(cluster(1, gpusPerHost), float32Sum(kind, 1<<24))
		if !slices.Equal(slices.Sorted(slices.Values(firstRead)), topo.AllRanks(gpusPerHost)) {
			t.Errorf("in %v, the ranks first read from %v", kind, firstRead)
		}
	}
}
