package algo

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/quant"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// offersOnHost reports whether all the ranks of a rank's host can offer their buffers for a trial, if it is large enough.
func (t trial) offersOnHost(rank int) bool {
	return !slices.ContainsFunc(t.topology.HostOf(rank), func(local int) bool {
		shape, _, _ := t.shape(local)
		shape.Count <<= 20
		offer := NewPlanner(t.topology, local, t.tuning).newBuilder(shape).offer()
		return offer == nil || offer.Declines
	})
}

// finishReading is the barrier that ends a zero-copy plan. The rank passes it only if all those of its host have arrived.
func (r *checkedRank) finishReading() {
	own := event{r.rank, 0, readAll}
	if r.events[own] == nil {
		r.events[own] = slices.Clone(r.clock)
	}
	r.observe(topo.AllRanks(len(r.topology.HostOf(r.rank))), 0, readAll)
}

func zeroCopyTrial(topology *topo.Topology, kind operation.Kind, algorithm string, random *rand.Rand) trial {
	t := randomTrial(topology, kind, algorithm, random)
	t.memory = shareable
	if len(topology.Hosts) > 1 {
		t.unmapped = random.Uint64() & random.Uint64()
	}
	return t
}

func TestEveryZeroCopyPlanIsRightAndEnds(t *testing.T) {
	random := rand.New(rand.NewPCG(6, 0))
	proved := make(map[operation.Kind]bool)
	for _, n := range []int{2, 2, 2, 3, 3, 4, 5, 8, 13} {
		if n > 4 && testing.Short() {
			break
		}
		for _, topology := range layouts(n, random) {
			forDataKinds(func(kind operation.Kind, algorithm string) {
				trial := zeroCopyTrial(topology, kind, algorithm, random)
				if slices.Contains(quantizedKinds, kind) && random.IntN(3) == 0 {
					trial.call.Bits = 8
					trial.count *= quant.Block / 4
					trial.call.Count = int64(trial.count)
				}
				trial.inspect = func(c *checker) { proved[kind] = proved[kind] || c.ranks[0].plan.ZeroCopy }
				if err := trial.prove(); err != nil {
					t.Fatal(err)
				}
			})
		}
	}
	for kind, zeroCopy := range proved {
		if zeroCopy == kind.Pairwise() {
			t.Errorf("%v: zero-copy is %v", kind, zeroCopy)
		}
	}
}

func TestAZeroCopyCollectiveOnOneHostStagesNoInput(t *testing.T) {
	for _, n := range []int{2, 8} {
		for _, kind := range mainKinds {
			for _, inPlace := range []bool{false, true} {
				for _, s := range NewPlanner(cluster(1, n), 1, Tuning{}).PlanZeroCopy(float32Sum(kind, 1<<20), inPlace).Steps {
					resultForRoot := kind == operation.Reduce && s.Action == plan.Reduce
					if (s.To.Space == plan.Slot || s.AlsoTo.Space == plan.Slot) && !resultForRoot {
						t.Errorf("%v on %d ranks has the step %+v", kind, n, s)
					}
				}
			}
		}
	}
}

func TestTheCheckerCatchesAPullInPlace(t *testing.T) {
	topology := cluster(1, 2)
	shape := float32Sum(operation.AllReduce, 8)
	err := trial{
		topology: topology, call: shape.Call, count: 8, inPlace: true, memory: shareable,
		tamper: func(rank int, p *plan.Plan) { *p = *NewPlanner(topology, rank, Tuning{}).PlanZeroCopy(shape, false) },
	}.prove()
	if err == nil || !strings.Contains(err.Error(), "races") {
		t.Errorf("got %v", err)
	}
}
