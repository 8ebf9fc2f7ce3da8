package reduce

import (
	"bytes"
	"math/rand/v2"
	"runtime"
	"testing"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// useUntilEnd makes set the one in use, until the test ends.
func useUntilEnd(t testing.TB, set kernelSet) {
	before := kernels
	kernels = set
	t.Cleanup(func() { kernels = before })
}

// withEachSet runs a test with every kernel set that this processor can run.
func withEachSet(t *testing.T, test func(*testing.T)) { withSets(t, kernelSets, test) }

// withVectorSets leaves out the portable set, which has nothing to be compared with.
func withVectorSets(t *testing.T, test func(*testing.T)) { withSets(t, kernelSets[1:], test) }

func withSets(t *testing.T, sets []kernelSet, test func(*testing.T)) {
	for _, set := range sets {
		t.Run(set.name, func(t *testing.T) {
			useUntilEnd(t, set)
			test(t)
		})
	}
}

// countVectorBytes counts what the vector kernels of one reduction do from now on, within withSets.
func countVectorBytes(typ elem.Type, op Op) *int {
	count := new(int)
	if kernel := kernels.table[typ][op]; kernel != nil {
		kernels.table[typ][op] = func(job *[7]uint64, from, to int) int {
			stop := kernel(job, from, to)
			*count += stop - from
			return stop
		}
	}
	return count
}

// compareWithPortable runs a job in place on its last input, with a second output if that is not nil.
func compareWithPortable(t *testing.T, job *Job, second []byte) {
	t.Helper()
	want := make([]byte, job.Size+1)[:job.Size]
	job.Out = pointer(want)
	job.runPortable(0, job.Size)
	job.Out, job.SecondOut = job.Inputs[len(job.Inputs)-1], pointer(second)
	job.Run()
	got := unsafe.Slice((*byte)(job.Out), job.Size)
	if second != nil && !bytes.Equal(second, got) {
		t.Fatalf("%d bytes from %d inputs: the outputs differ", job.Size, len(job.Inputs))
	}
	for at := range want {
		if got[at] != want[at] {
			t.Fatalf("%d bytes from %d inputs: byte %d is %#x, want %#x", job.Size, len(job.Inputs), at, got[at], want[at])
		}
	}
}

func compareRandomJob(t *testing.T, random *rand.Rand, typ elem.Type, op Op, size, inputs int) {
	t.Helper()
	job := Job{Op: op, Type: typ, Size: size - size%typ.Size(), NonTemporal: random.IntN(2) == 0, SecondNonTemporal: random.IntN(2) == 0}
	for range inputs {
		input := placed(t, random, job.Size)
		if random.IntN(4) == 0 {
			input = guarded(t, job.Size+1)[:job.Size] // not even aligned to an element
		}
		fill(random, input)
		job.Inputs = append(job.Inputs, pointer(input))
		job.Weights = append(job.Weights, []float64{1, 2, 3, 1.1}[random.IntN(4)])
	}
	var second []byte
	if random.IntN(2) == 0 {
		second = placed(t, random, job.Size)
	}
	compareWithPortable(t, &job, second)
}

func TestVectorKernelsMatchPortableOnes(t *testing.T) {
	withVectorSets(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(1, 1))
		for typ := elem.Int8; typ < elem.Limit; typ++ {
			for op := Sum; op < Limit; op++ {
				if !op.Accepts(typ) || vectorKernels[typ][op] == nil && op != Sum {
					continue
				}
				t.Run(typ.String()+"/"+op.String(), func(t *testing.T) {
					vectorBytes := countVectorBytes(typ, op)
					for i := range 60 {
						compareRandomJob(t, random, typ, op, random.IntN(1200), 1+i%5)
					}
					if vectorKernels[typ][op] != nil && *vectorBytes == 0 {
						t.Error("the vector kernel did nothing")
					}
				})
			}
		}
	})
}

func TestLargeJobsAlignTheirNonTemporalStores(t *testing.T) {
	withVectorSets(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(4, 4))
		for i := range 24 {
			typ, op := []elem.Type{elem.Float32, elem.BFloat16, elem.Float64}[i%3], []Op{Sum, Avg}[i%2]
			compareRandomJob(t, random, typ, op, minAligned+random.IntN(300), 2+random.IntN(2))
		}
	})
	memory := guarded(t, minAligned+cacheLine)
	job := Job{Op: Sum, Type: elem.Float32, Size: minAligned, Inputs: []unsafe.Pointer{pointer(memory[16:])}, Out: pointer(memory[16:]), NonTemporal: true}
	if start, nonTemporal := job.alignStores(); start != cacheLine-16 || nonTemporal != outNonTemporal {
		t.Errorf("the kernel starts at %d with the bits %b", start, nonTemporal)
	}
}

// Each value meets one within a few binades of itself, so that sums need rounding and often tie.
func TestEveryNarrowFloatMatchesPortableKernels(t *testing.T) {
	withVectorSets(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(5, 5))
		for _, typ := range []elem.Type{elem.Float16, elem.BFloat16} {
			for _, op := range []Op{Sum, Prod, Min, Max, Avg} {
				if testing.Short() && op != Sum {
					continue
				}
				every, near := make([]uint16, 1<<16), make([]uint16, 1<<16)
				for i := range every {
					every[i], near[i] = uint16(i), uint16(i)^uint16(random.Uint32())&0x8fff
				}
				inputs := []unsafe.Pointer{pointer(every), pointer(near)}
				compareWithPortable(t, &Job{Op: op, Type: typ, Size: 2 * len(every), Inputs: inputs, Weights: []float64{1, 2}}, nil)
			}
		}
	})
}

func TestSumMinAndMaxAreVectorised(t *testing.T) {
	if runtime.GOARCH == "arm64" && Kernels() != "NEON" {
		t.Errorf("arm64 runs the %s kernels", Kernels())
	}
	for _, set := range kernelSets[1:] {
		for typ := elem.Int8; typ < elem.Float8E4M3; typ++ {
			for _, op := range []Op{Sum, Min, Max} {
				if set.table[typ][op] == nil {
					t.Errorf("%s has no kernel for %v of %v", set.name, op, typ)
				}
			}
		}
	}
}
