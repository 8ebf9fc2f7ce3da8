package algo

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// cluster returns the topology of that many hosts, each with that many ranks.
func cluster(hosts, ranks int) *topo.Topology {
	labels := make([]int, hosts*ranks)
	for rank := range labels {
		labels[rank] = rank / ranks
	}
	return topo.New(labels, 1)
}

// forDataKinds calls try for every algorithm of every collective that has buffers.
func forDataKinds(try func(kind operation.Kind, algorithm string)) {
	for kind := range operation.Limit {
		for _, algorithm := range collectives[kind].algorithms {
			if kind.MovesData() {
				try(kind, algorithm.name)
			}
		}
	}
}

func proveOnDevices(t *testing.T, topology *topo.Topology, random *rand.Rand) {
	memories := []memory{withWindows, withWindows, withoutWindows}
	if len(topology.Hosts) == 1 {
		memories = append(memories, onOneGPU, onOneGPU)
	}
	forDataKinds(func(kind operation.Kind, algorithm string) {
		trial := randomTrial(topology, kind, algorithm, random)
		trial.memory = memories[random.IntN(len(memories))]
		trial.unmapped = random.Uint64() * uint64(random.IntN(2))
		if random.IntN(3) == 0 && trial.memory != onOneGPU && !kind.Pairwise() { // one round, and a short Broadcast
			trial.tuning.ChunkSize = 0
			trial.count = min(trial.count, 2*topology.Size())
			trial.call.Count = int64(trial.count)
		}
		if err := trial.prove(); err != nil {
			t.Fatal(err)
		}
	})
}

func TestEveryDevicePlanIsRightAndEnds(t *testing.T) {
	for _, n := range []int{1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 17, 24, 33} {
		if n > 6 && testing.Short() {
			break
		}
		t.Run(fmt.Sprint(n, " ranks"), func(t *testing.T) {
			t.Parallel()
			random := rand.New(rand.NewPCG(uint64(n), 1))
			for range max(1, 24-2*n) {
				for _, topology := range layouts(n, random) {
					proveOnDevices(t, topology, random)
				}
			}
		})
	}
}

func TestDevicePlansOfClusters(t *testing.T) {
	random := rand.New(rand.NewPCG(4, 0))
	for _, topology := range []*topo.Topology{cluster(2, 2), cluster(2, 8), cluster(5, 3), cluster(8, 8), cluster(66, 1)} {
		if topology.Size() <= 16 || !testing.Short() {
			proveOnDevices(t, topology, random)
		}
	}
}

func TestCheckerCatchesPlantedFaultsInDevicePlans(t *testing.T) {
	onTasks := func(change func(*plan.Step)) func(int, *plan.Plan) {
		return func(_ int, p *plan.Plan) {
			for i := range p.Tasks() {
				change(&p.Tasks()[i])
			}
		}
	}
	for want, tamper := range map[string]func(int, *plan.Plan){
		"never written": onTasks(func(s *plan.Step) { s.Lag = 0 }),
		"two writes race": func(_ int, p *plan.Plan) { // the second task writes what the first does, in the same tick
			p.Steps = slices.Insert(p.Steps, p.FirstTask, p.Steps[p.FirstTask])
			p.EndTask++
		},
		"out of step": func(rank int, p *plan.Plan) { p.Depth += rank % 2 },
		"only the GPU": func(_ int, p *plan.Plan) {
			p.Steps[slices.IndexFunc(p.Steps, func(s plan.Step) bool { return s.Action == plan.Send })].From = src
		},
	} {
		err := trial{
			topology: cluster(2, 2), tuning: Tuning{Algorithm: "slices"}, count: 8, memory: withWindows, tamper: tamper,
			call: operation.Call{Kind: operation.AllReduce, Type: elem.Float32, Op: reduce.Sum, Count: 8},
		}.prove()
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func TestTheWindowAndTheRingSufficeAtAnySize(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 0))
	for _, n := range []int{2, 3, 5, 17, 64, 65, 1000, topo.MaxRanks} {
		if n == topo.MaxRanks && testing.Short() {
			break
		}
		for _, topology := range append(layouts(n, random)[1:], cluster(divideUp(n, 8), min(n, 8))) {
			for _, kind := range mainKinds {
				for _, algorithm := range collectives[kind].algorithms {
					tuning := Tuning{Algorithm: algorithm.name, Reproducible: random.IntN(4) == 0, SomeLackGPUs: n < 100 && random.IntN(4) == 0}
					shape, ring := float32Sum(kind, 1<<(10+random.IntN(24))), plan.RingSize
					if tuning.SomeLackGPUs {
						ring = plan.ScratchSize
					}
					p := NewPlanner(topology, random.IntN(2)*random.IntN(n), tuning).PlanOnDevice(shape, DeviceCall{Windows: !tuning.SomeLackGPUs})
					if scratchOf(p) > ring || windowUsed(p) > plan.WindowSlotSize {
						t.Errorf("%v of %d, %+v, %d ranks on %d hosts: %d bytes of the ring, and %d of a slot",
							kind, shape.Count, tuning, n, len(topology.Hosts), scratchOf(p), windowUsed(p))
					}
				}
			}
		}
	}
}

func windowUsed(p *plan.Plan) (bytes int) {
	for _, task := range p.Tasks() {
		for place := range task.Outputs {
			if place.Space == plan.Slot {
				bytes = max(bytes, place.Offset+task.Width)
			}
		}
	}
	return bytes
}
