package quant

import (
	"math"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

var (
	types    = []elem.Type{elem.Float32, elem.BFloat16, elem.Float16}
	infinity = float32(math.Inf(1))
)

func pointer[T any](s []T) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(s)) }

func nameOf(set *kernelSet) string {
	if set == nil {
		return "portable"
	}
	return set.name
}

// useUntilEnd makes set the one in use, until the test ends.
func useUntilEnd(t testing.TB, set *kernelSet) {
	before := kernels
	kernels = set
	t.Cleanup(func() { kernels = before })
}

// withSets runs a test with each of the kernel sets and each width of code, and always with the same seed.
func withSets(t *testing.T, sets []*kernelSet, test func(*testing.T, Bits, *rand.Rand)) {
	for _, set := range sets {
		for bits, name := range map[Bits]string{8: "/8", 4: "/4"} {
			t.Run(nameOf(set)+name, func(t *testing.T) {
				useUntilEnd(t, set)
				test(t, bits, rand.New(rand.NewPCG(1, uint64(bits))))
			})
		}
	}
}

// elementsFrom rounds values to a type.
func elementsFrom(typ elem.Type, values []float32) []byte {
	if typ == elem.Float32 {
		return unsafe.Slice((*byte)(pointer(values)), 4*len(values))
	}
	narrow, format := make([]uint16, len(values)), typ.Format()
	for i, x := range values {
		narrow[i] = format.Round(x)
	}
	return unsafe.Slice((*byte)(pointer(narrow)), 2*len(values))
}

func packJob(bits Bits, values []float32, run []byte) *Job {
	return &Job{Bits: bits, Type: elem.Float32, Count: len(values), Inputs: []unsafe.Pointer{pointer(values)}, Weights: []float32{1}, Out: pointer(run)}
}

func pack(bits Bits, values []float32) []byte {
	run := make([]byte, bits.Size(len(values)))
	packJob(bits, values, run).Pack()
	return run
}

func unpack(bits Bits, run []byte, count int) []float32 {
	values := make([]float32, count)
	job := Job{Bits: bits, Type: elem.Float32, Count: count, Inputs: []unsafe.Pointer{pointer(run)}, Packed: true, Out: pointer(values)}
	job.Unpack()
	return values
}

// finiteValues returns blocks that are of ordinary sizes, of any size, zeros, denormals, or full of ties.
func finiteValues(random *rand.Rand, bits Bits, count int) []float32 {
	values := make([]float32, count)
	for start := 0; start < count; start += Block {
		kind, exponent := random.IntN(8), random.IntN(30)-20
		if kind == 0 {
			exponent = random.IntN(260) - 149
		}
		block, limit := values[start:min(start+Block, count)], int(bits.largestCode())
		for i := range block {
			x := random.NormFloat64()
			switch kind {
			case 1:
				x = math.Copysign(0, x)
			case 2:
				x = math.Ldexp(x, -130-exponent)
			case 3:
				x = float64(random.IntN(4*limit+1)-2*limit) / 2
			}
			block[i] = float32(math.Ldexp(x, exponent))
		}
		if kind == 3 { // The scale is then a power of two.
			block[random.IntN(len(block))] = float32(math.Ldexp(float64(limit), exponent))
		}
	}
	return values
}

// sprinkle puts a few of the extremes at random places.
func sprinkle(random *rand.Rand, values []float32, extremes ...float32) {
	for range min(len(values), 1+random.IntN(4)) {
		values[random.IntN(len(values))] = extremes[random.IntN(len(extremes))]
	}
}
