package algo

import (
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/topo"
)

func TestMain(m *testing.M) {
	debug.SetGCPercent(400) // the checker keeps little and drops much, so collecting would take a third of the time
	m.Run()
}

// mainKinds are the collectives that have a count, and whose plans are cut into chunks. The recorded hash of the plans
// depends on this list.
var mainKinds = []operation.Kind{
	operation.AllReduce, operation.Reduce, operation.Broadcast, operation.AllGather, operation.ReduceScatter, operation.AllToAll,
}

// float32Sum returns the shape of a collective of count elements, which are summed if it reduces.
func float32Sum(kind operation.Kind, count int64) *operation.Shape {
	return &operation.Shape{Call: operation.Call{Kind: kind, Type: elem.Float32, Op: reduce.Sum, Count: count}}
}

// layouts returns one host, a host per rank, and uneven hosts whose ranks are not consecutive.
func layouts(n int, random *rand.Rand) []*topo.Topology {
	lopsided, scattered := make([]int, n), make([]int, n)
	for rank := range n {
		lopsided[rank] = min(rank, 1)
		scattered[rank] = random.IntN(1 + random.IntN(1+n/2))
	}
	return []*topo.Topology{
		topo.New(make([]int, n), 1), topo.New(topo.AllRanks(n), 1), topo.New(lopsided, 2), topo.New(scattered, 1),
	}
}

// randomTrial draws what the loops over sizes, layouts, kinds and algorithms leave open.
func randomTrial(topology *topo.Topology, kind operation.Kind, algorithm string, random *rand.Rand) trial {
	n := topology.Size()
	t := trial{topology: topology, tuning: Tuning{Algorithm: algorithm}, inPlace: random.IntN(2) == 0}
	t.call = operation.Call{Kind: kind, Type: []elem.Type{elem.Float32, elem.Float32, elem.BFloat16}[random.IntN(3)]}
	if kind.Rooted() {
		t.call.Root = int16(random.IntN(n))
	}
	if kind.Reduces() {
		t.call.Op = reduce.Sum
		t.tuning.Reproducible = random.IntN(8) == 0
	}
	// Small groups go round the staging buffer's slots more than once. Large ones have more to check in each round.
	rounds := 1 + random.IntN(max(2, 2*plan.Slots-n))
	perRound := 1 + random.IntN(max(2, 24-n))
	dst, src := kind.Roles(true)
	if dst != operation.Blocked && src != operation.Blocked {
		perRound = 1 + random.IntN(n+24)
	}
	if dst != operation.Unused || src != operation.Unused {
		t.count = max(0, rounds*perRound-random.IntN(3))
	}
	t.tuning.ChunkSize = perRound * t.call.Type.Size()
	if !kind.Pairwise() {
		t.call.Count = int64(t.count)
	}
	return t
}

func proveAll(t *testing.T, n, repeats int) {
	random := rand.New(rand.NewPCG(uint64(n), 0))
	for range repeats {
		for _, topology := range layouts(n, random) {
			for kind := range operation.Limit {
				for _, algorithm := range collectives[kind].algorithms {
					if err := randomTrial(topology, kind, algorithm.name, random).prove(); err != nil {
						t.Fatal(err)
					}
				}
			}
		}
	}
}

func TestEveryPlanIsRightAndEnds(t *testing.T) {
	for n := 1; n <= 64 && (n <= 6 || !testing.Short()); n++ {
		t.Run(fmt.Sprint(n, " ranks"), func(t *testing.T) {
			t.Parallel()
			proveAll(t, n, max(1, 12-n))
		})
	}
}

func TestReductionsBeyondOneLevelOfHosts(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for _, n := range []int{65, 129} {
		for _, algorithm := range reductions {
			for _, kind := range []operation.Kind{operation.AllReduce, operation.Reduce} {
				if err := randomTrial(topo.New(topo.AllRanks(n), 1), kind, algorithm.name, random).prove(); err != nil {
					t.Fatal(err)
				}
			}
		}
	}
}

// Among few hosts the choice depends on the cores at hand, and the bits must not.
func TestAlgorithmsAddInOneOrderAmongFewHosts(t *testing.T) {
	for _, labels := range [][]int{{0, 1, 2}, {0, 1, 2, 3}, {0, 1, 1, 2, 0, 3, 1}} {
		for _, kind := range []operation.Kind{operation.AllReduce, operation.ReduceScatter} {
			orders := make(map[uint64]string)
			for _, algorithm := range collectives[kind].algorithms {
				err := trial{
					topology: topo.New(labels, 1), tuning: Tuning{Algorithm: algorithm.name}, count: 9,
					call: operation.Call{Kind: kind, Type: elem.Float32, Op: reduce.Sum, Count: 9},
					inspect: func(c *checker) {
						for _, r := range c.ranks {
							orders[r.dst[0].value.order] = r.plan.Algorithm
						}
					},
				}.prove()
				if err != nil {
					t.Fatal(err)
				}
			}
			if len(orders) != 1 {
				t.Errorf("%v on %v: the orders are %v", kind, labels, orders)
			}
		}
	}
}

func TestCheckerCatchesPlantedFaults(t *testing.T) {
	without := func(action plan.Action) func(int, *plan.Plan) {
		return func(rank int, p *plan.Plan) {
			if rank == 1 {
				p.Steps = slices.DeleteFunc(p.Steps, func(s plan.Step) bool { return s.Action == action })
			}
		}
	}
	twice := func(_ int, p *plan.Plan) {
		for _, s := range p.Steps {
			if s.Action == plan.Reduce {
				s.Inputs[1] = s.Inputs[0]
			}
		}
	}
	for _, c := range []struct {
		want   string
		tamper func(int, *plan.Plan)
	}{
		{"deadlock", without(plan.Publish)},
		{"races", without(plan.Await)},
		{"never written", without(plan.Wait)},
		{"without a claim", without(plan.Claim)},
		{"counted twice", twice},
	} {
		err := trial{
			topology: topo.New([]int{0, 0, 1, 1}, 1), tuning: Tuning{Algorithm: "slices"}, count: 8, tamper: c.tamper,
			call: operation.Call{Kind: operation.AllReduce, Type: elem.Float32, Op: reduce.Sum, Count: 8},
		}.prove()
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("want %q, got %v", c.want, err)
		}
	}
}

func TestStagingIsBoundedAtAnySize(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 0))
	for _, n := range []int{2, 3, 5, 17, 64, 65, 1000, topo.MaxRanks} {
		if n == topo.MaxRanks && testing.Short() {
			break
		}
		for _, topology := range layouts(n, random) {
			for _, kind := range mainKinds {
				for _, algorithm := range collectives[kind].algorithms {
					for _, count := range []int64{1 << random.IntN(17), 1 << (17 + random.IntN(17))} {
						tuning := Tuning{Algorithm: algorithm.name, Reproducible: random.IntN(3) == 0}
						call := operation.Call{Kind: kind, Type: elem.Float64, Op: reduce.Sum, Count: count}
						shape := operation.Shape{Call: call, InPlace: true}
						if p := NewPlanner(topology, random.IntN(2)*random.IntN(n), tuning).Plan(&shape); !fitsItsStaging(p) {
							t.Errorf("%v of %d, %+v, %d ranks on %d hosts: %d bytes of scratch, stride %d",
								kind, count, tuning, n, len(topology.Hosts), p.Scratch*p.Depth, p.Stride)
						}
					}
				}
			}
		}
	}
}

func fitsItsStaging(p *plan.Plan) bool {
	for _, s := range p.Steps {
		for _, place := range []plan.Place{s.To, s.AlsoTo} {
			if place.Space == plan.Slot && place.Offset+s.Width > plan.SlotSize {
				return false
			}
		}
	}
	return p.Scratch*p.Depth <= plan.ScratchSize
}

// The engine runs such a plan without reading its steps.
func TestAnExchangeHasTheStepsThatTheEngineAssumes(t *testing.T) {
	for count, space := range map[int64]plan.Space{plan.InlineSize: plan.Inline, plan.InlineSize + 1: plan.Slot} {
		shape := operation.Shape{Call: operation.Call{Kind: operation.AllReduce, Type: elem.Int8, Op: reduce.Sum, Count: count}}
		p := NewPlanner(topo.New(make([]int, 3), 1), 1, Tuning{}).Plan(&shape)
		var actions []plan.Action
		for _, s := range p.Steps {
			actions = append(actions, s.Action)
		}
		want := []plan.Action{plan.Claim, plan.Copy, plan.Publish, plan.Await, plan.Reduce}
		if p.OneShot == nil || !slices.Equal(actions, want) ||
			p.Stride != int(count) || p.Steps[1].To != (plan.Place{Space: space, Owner: 1}) {
			t.Errorf("%d bytes: %+v", count, p)
		}
	}
}
