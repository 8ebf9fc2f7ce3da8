package algo

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/quant"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// packedRun names a run of blocks in the scratch space of one round. The checker gives it a cell for each value.
type packedRun struct{ rank, ring, offset int }

func (r *checkedRank) packedCells(p plan.Place, round, size int) []*cell {
	must(p.Space == plan.Scratch && p.Offset+r.plan.Span(&p, size) <= r.plan.Scratch, "a run of blocks is outside the scratch space")
	key, count := packedRun{r.rank, round % r.plan.Depth, p.Offset}, size/r.size
	if have := r.packed[key]; len(have) < count {
		r.packed[key] = append(have, newCells(count-len(have))...)
	}
	return r.packed[key][:count]
}

// checkRounding checks that a Pack starts on a block, and notes its residual in the source.
func (r *checkedRank) checkRounding(step *plan.Step, round int, result []symbol, by *access) {
	if step.Action != plan.Pack || len(result) == 0 {
		return
	}
	starts := r.srcStarts
	block, _ := slices.BinarySearch(starts, result[0].position+1)
	must((result[0].position-starts[block-1])%quant.Block == 0, "a run starts within a block")
	must(r.feedback == (step.Residual.Space == plan.Src), "a rounding's error is lost, or kept without feedback")
	if !r.feedback {
		return
	}
	cells := r.writable(step.Residual, round, len(result)*r.size)
	for i, c := range cells {
		must(c == r.src[result[i].position], "a residual goes to the wrong element")
		must(step.Inputs[0].Packed == (c.losses == 1), "a residual overwrites another, or is added to an input")
		c.losses++
	}
	write(cells, make([]symbol, len(cells)), r.clock, by)
}

// checkFeedback checks that no source keeps its input, and that each rounding of each element is held by one source.
func checkFeedback(t *testing.T, c *checker, roundings int) {
	for position := range c.ranks[0].src {
		losses := 0
		for _, r := range c.ranks {
			if r.src[position].value.count > 0 {
				t.Fatalf("rank %d keeps element %d of its source", r.rank, position)
			}
			losses += r.src[position].losses
		}
		if losses != roundings {
			t.Fatalf("the sources hold %d of the %d roundings of element %d", losses, roundings, position)
		}
	}
}

var quantizedKinds = []operation.Kind{operation.AllReduce, operation.ReduceScatter, operation.ReduceScatterV}

func TestQuantizedPlansAreRightAndEnd(t *testing.T) {
	random := rand.New(rand.NewPCG(4, 0))
	for _, n := range []int{1, 2, 2, 3, 4, 5, 7, 12} {
		if n > 4 && testing.Short() {
			break
		}
		for _, topology := range layouts(n, random) {
			for _, kind := range quantizedKinds {
				for _, memory := range []memory{inHost, withWindows, withoutWindows} {
					proveQuantized(t, topology, kind, memory, random)
				}
			}
		}
	}
}

func proveQuantized(t *testing.T, topology *topo.Topology, kind operation.Kind, memory memory, random *rand.Rand) {
	trial := randomTrial(topology, kind, "", random)
	trial.memory = memory
	trial.call.Quantization = operation.Quantization{Bits: quant.Bits(4 << random.IntN(2)), Feedback: random.IntN(2) == 0}
	trial.inPlace = trial.inPlace && !trial.call.Feedback
	trial.count = trial.count*quant.Block/4 + random.IntN(3)
	trial.call.Count = int64(trial.count)
	trial.tuning.ChunkSize *= quant.Block / 4

	trial.inspect = func(c *checker) {
		hosts := len(topology.Hosts)
		if trial.tuning.Reproducible || memory == withoutWindows && hosts > 1 {
			hosts = topology.Size()
		}
		if quantized := c.ranks[0].plan.Bits != 0; quantized != (hosts > 1) {
			t.Fatalf("among %d hosts, quantised is %v", hosts, quantized)
		}
		switch {
		case !trial.call.Feedback:
		case hosts == 1:
			checkFeedback(t, c, 0)
		case kind == operation.AllReduce:
			checkFeedback(t, c, hosts+1)
		default:
			checkFeedback(t, c, hosts)
		}
	}
	if err := trial.prove(); err != nil {
		t.Fatal(err)
	}
}

func TestQuantizedPlansFitTheirMemory(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 0))
	for _, n := range []int{2, 3, 17, 300, operation.MaxQuantizedRanks} {
		for _, topology := range layouts(n, random) {
			for _, kind := range quantizedKinds[:2] {
				for _, tuning := range []Tuning{{}, {SomeLackGPUs: true}} {
					call := operation.Call{Kind: kind, Type: elem.Float32, Op: reduce.Sum, Count: 1 << (8 + random.IntN(20))}
					call.Bits = quant.Bits(4 << random.IntN(2))
					if p := NewPlanner(topology, 0, tuning).Plan(&operation.Shape{Call: call}); !fitsItsStaging(p) {
						t.Errorf("%+v, %d ranks on %d hosts: %d bytes of scratch, stride %d", call, n, len(topology.Hosts), p.Scratch*p.Depth, p.Stride)
					}
				}
			}
		}
	}
}
