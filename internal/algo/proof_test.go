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

// trial is one collective on all ranks.
type trial struct {
	topology *topo.Topology
	tuning   Tuning
	call     operation.Call
	count    int
	inPlace  bool
	tamper   func(rank int, p *plan.Plan)
	inspect  func(*checker) // once it has run
}

// blockSize is the number of elements that go from one rank to another.
func (t trial) blockSize(from, to int) int {
	switch t.call.Kind {
	case operation.AllGatherV, operation.GatherV:
		return from * 5 % (t.count + 1)
	case operation.ReduceScatterV, operation.ScatterV:
		return to * 5 % (t.count + 1)
	case operation.AllToAllV:
		return (from + to) * 5 % (t.count + 1)
	}
	return t.count
}

// sides says whether a rank's source and destination have a block per rank, and whether it has them at all.
func (t trial) sides(rank int) (srcBlocks, dstBlocks, hasSrc, hasDst bool) {
	root := rank == int(t.call.Root)
	switch t.call.Kind {
	case operation.Reduce:
		return false, false, true, root
	case operation.Broadcast:
		return false, false, root, true
	case operation.AllGather, operation.AllGatherV:
		return false, true, true, true
	case operation.ReduceScatter, operation.ReduceScatterV:
		return true, false, true, true
	case operation.AllToAll, operation.AllToAllV:
		return true, true, true, true
	case operation.Gather, operation.GatherV:
		return false, root, true, root
	case operation.Scatter, operation.ScatterV:
		return root, false, root, true
	}
	return false, false, true, true
}

// layout returns where each block of one of a rank's buffers starts, and then where they end.
func (t trial) layout(rank int, blocks bool, size func(peer int) int) (l operation.Layout, starts []int) {
	peers := []int{rank}
	if blocks {
		peers = topo.AllRanks(t.topology.Size())
	}
	starts = []int{0}
	for i, peer := range peers {
		if starts = append(starts, starts[i]+size(peer)); t.call.Kind.Vector() {
			l.Counts = append(l.Counts, size(peer))
		}
	}
	return l, starts
}

func newCells(n int) []*cell {
	cells, room := make([]*cell, n), make([]cell, n)
	for i := range cells {
		cells[i] = &room[i]
	}
	return cells
}

func (t trial) prove() (err error) {
	defer func() {
		switch v := recover().(type) {
		case nil:
		case violation:
			err = fmt.Errorf("%s\n%+v %+v, %d elements, in place %v, hosts %v", v, t.call, t.tuning, t.count, t.inPlace, t.topology.Hosts)
		default:
			panic(v)
		}
	}()
	n := t.topology.Size()
	c := &checker{
		topology: t.topology, size: t.call.Type.Size(), base: uint64(t.count % plan.Slots),
		staging: map[area][]*cell{}, events: map[event]clock{}, waiting: make([][]*message, n*n),
	}
	srcStarts, dstStarts := make([][]int, n), make([][]int, n)
	for rank := range n {
		srcBlocks, dstBlocks, hasSrc, hasDst := t.sides(rank)
		shape := operation.Shape{Call: t.call, InPlace: t.inPlace, Own: t.blockSize(rank, rank)}
		shape.Src, srcStarts[rank] = t.layout(rank, srcBlocks, func(peer int) int { return t.blockSize(rank, peer) })
		shape.Dst, dstStarts[rank] = t.layout(rank, dstBlocks, func(peer int) int { return t.blockSize(peer, rank) })
		r := &checkedRank{checker: c, rank: rank, clock: make(clock, n)}
		r.plan = NewPlanner(t.topology, rank, t.tuning).Plan(&shape)
		if r.transfers = make([]*message, r.plan.Rounds*r.plan.Transfers); t.tamper != nil {
			t.tamper(rank, r.plan)
		}
		if hasSrc {
			r.src = newCells(slices.Max(srcStarts[rank]))
		}
		if hasDst {
			r.dst = newCells(slices.Max(dstStarts[rank]))
		}
		switch {
		case !t.inPlace || !hasSrc || !hasDst:
		case srcBlocks == dstBlocks:
			r.dst = r.src
		case srcBlocks:
			r.dst = r.src[srcStarts[rank][rank]:][:len(r.dst)]
		default:
			r.src = r.dst[dstStarts[rank][rank]:][:len(r.src)]
		}
		for position, cell := range r.src {
			cell.value = inputSymbol(rank, position)
		}
		c.ranks = append(c.ranks, r)
	}
	c.run()
	if t.checkResults(c, srcStarts, dstStarts); t.inspect != nil {
		t.inspect(c)
	}
	return nil
}

func (t trial) checkResults(c *checker, srcStarts, dstStarts [][]int) {
	n, kind := len(c.ranks), t.call.Kind
	var rankOrder uint64
	for rank := range n {
		rankOrder = operation.Mix(rankOrder, uint64(rank))
	}
	for _, r := range c.ranks {
		must(kind != operation.Barrier || !slices.Contains(r.clock, 0), "rank %d leaves the barrier early", r.rank)
		_, dstBlocks, _, _ := t.sides(r.rank)
		for at, cell := range r.dst {
			from, position := int(t.call.Root), at
			if dstBlocks {
				next, _ := slices.BinarySearch(dstStarts[r.rank], at+1)
				from, position = next-1, at-dstStarts[r.rank][next-1]
			}
			if srcBlocks, _, _, _ := t.sides(from); srcBlocks {
				position += srcStarts[from][r.rank]
			}
			got := cell.value
			if !kind.Reduces() {
				must(got == inputSymbol(from, position), "rank %d has the wrong element %d", r.rank, at)
				continue
			}
			must(got.count == n && got.position == position, "element %d of rank %d combines %d ranks' element %d", at, r.rank, got.count, got.position)
			must(kind != operation.AllReduce || got == c.ranks[0].dst[at].value, "ranks 0 and %d get different bits", r.rank)
			levels := min(t.topology.MaxLocalRanks()-1, 1) + min(len(t.topology.Hosts)-1, 1) + (len(t.topology.Hosts)-1)/wideRadix
			must(!t.call.Type.IsNarrow() || got.roundings <= max(levels, 1), "a narrow float is rounded %d times", got.roundings)
			must(!t.tuning.Reproducible || got.order == rankOrder, "a reproducible result is not in rank order")
		}
	}
}

// layouts returns one host, a host per rank, and uneven hosts whose ranks are not consecutive.
func layouts(n int, random *rand.Rand) []*topo.Topology {
	lopsided, scattered := make([]int, n), make([]int, n)
	for rank := range n {
		lopsided[rank], scattered[rank] = min(rank, 1), random.IntN(1+random.IntN(1+n/2))
	}
	return []*topo.Topology{topo.New(make([]int, n), 1), topo.New(topo.AllRanks(n), 1), topo.New(lopsided, 2), topo.New(scattered, 1)}
}

// randomTrial draws what the loops over sizes, layouts, kinds and algorithms leave open.
func randomTrial(topology *topo.Topology, kind operation.Kind, algorithm string, random *rand.Rand) trial {
	n := topology.Size()
	t := trial{topology: topology, tuning: Tuning{Algorithm: algorithm}, inPlace: random.IntN(2) == 0}
	t.call = operation.Call{Kind: kind, Type: []elem.Type{elem.Float32, elem.Float32, elem.BFloat16}[random.IntN(3)]}
	if kind.Rooted() {
		t.call.Root = int32(random.IntN(n))
	}
	if kind.Reduces() {
		t.call.Op, t.tuning.Reproducible = reduce.Sum, random.IntN(8) == 0
	}
	// Small groups go round the board more than once. Large ones have more to check in each round.
	rounds := 1 + random.IntN(max(2, 2*plan.Slots-n))
	perRound := 1 + random.IntN(max(2, 24-n))
	if kind <= operation.Broadcast {
		perRound = 1 + random.IntN(n+24)
	}
	if kind != operation.Barrier {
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
			for kind := operation.Barrier; kind < operation.Send; kind++ {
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

func TestSmallBlocksTakeFewLinksAmongManyHosts(t *testing.T) {
	const hosts, most = topo.MaxRanks, 28
	for _, kind := range []operation.Kind{operation.AllGather, operation.ReduceScatter} {
		for _, rank := range []int{0, 1, 777} {
			shape := operation.Shape{Call: operation.Call{Kind: kind, Type: elem.Float32, Op: reduce.Sum, Count: 1}}
			if p := NewPlanner(topo.New(topo.AllRanks(hosts), 1), rank, Tuning{}).Plan(&shape); len(p.Peers) > most {
				t.Errorf("%v by %s takes rank %d to %d peers", kind, p.Algorithm, rank, len(p.Peers))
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
			for _, kind := range []operation.Kind{operation.AllReduce, operation.Reduce, operation.Broadcast, operation.AllGather, operation.ReduceScatter, operation.AllToAll} {
				for _, algorithm := range collectives[kind].algorithms {
					for _, count := range []int64{1 << random.IntN(17), 1 << (17 + random.IntN(17))} {
						tuning := Tuning{Algorithm: algorithm.name, Reproducible: random.IntN(3) == 0}
						shape := operation.Shape{Call: operation.Call{Kind: kind, Type: elem.Float64, Op: reduce.Sum, Count: count}, InPlace: true}
						if p := NewPlanner(topology, random.IntN(2)*random.IntN(n), tuning).Plan(&shape); !fitsItsStaging(p) {
							t.Errorf("%v of %d, %+v, %d ranks on %d hosts: %d bytes of scratch, stride %d", kind, count, tuning, n, len(topology.Hosts), p.Scratch*p.Depth, p.Stride)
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
		if want := []plan.Action{plan.Claim, plan.Copy, plan.Publish, plan.Await, plan.Reduce}; p.OneShot == nil || !slices.Equal(actions, want) ||
			p.Stride != int(count) || p.Steps[1].To != (plan.Place{Space: space, Owner: 1}) {
			t.Errorf("%d bytes: %+v", count, p)
		}
	}
}

func TestEveryRankCarriesALargeReductionBetweenCrowdedHosts(t *testing.T) {
	shape := operation.Shape{Call: operation.Call{Kind: operation.AllReduce, Type: elem.Float32, Op: reduce.Sum, Count: 1 << 24}}
	if got := NewPlanner(topo.New([]int{0, 0, 1, 1, 2, 2, 3, 3}, 4), 0, Tuning{}).Plan(&shape).Algorithm; got != "slices" {
		t.Errorf("got %s, which leaves most links idle", got)
	}
}

func TestCostModelFollowsTheSize(t *testing.T) {
	for _, labels := range [][]int{{0, 0, 0, 0}, {0, 0, 1, 1, 1, 2, 3}} {
		for count, want := range map[int64]string{2: "direct", 1 << 22: "slices"} {
			for rank := range labels {
				shape := operation.Shape{Call: operation.Call{Kind: operation.AllReduce, Type: elem.Float32, Op: reduce.Sum, Count: count}}
				if got := NewPlanner(topo.New(labels, 1), rank, Tuning{}).Plan(&shape).Algorithm; got != want {
					t.Errorf("rank %d of %v, %d elements: %s, want %s", rank, labels, count, got, want)
				}
			}
		}
	}
}
