package quant

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// testCount makes more than one batch, and a last block that is not whole.
const testCount = (batchBlocks+3)*Block + 5

func TestLayoutOfARun(t *testing.T) {
	for bits, want := range map[Bits][]byte{
		8: slices.Concat([]byte{127, 2, 0xfe}, make([]byte, 13), []byte{0x81, 4}, make([]byte, 14), []byte{0x80, 0x3f}),
		4: slices.Concat([]byte{0x97, 0x42, 0x0e}, make([]byte, 13), []byte{0x80, 0x3f}),
	} {
		limit := float32(bits.largestCode()) // which makes the scale 1
		values := []float32{0: limit, 1: 2.5, 2: -1.5, 16: -limit, 17: 3.5, 31: 0}
		if got := pack(bits, values); !bytes.Equal(got, want) {
			t.Errorf("%d bits:\n got %x\nwant %x", bits, got, want)
		}
	}
}

// checkError checks that each finite value is within half a step of its result, and that the others are unchanged.
func checkError(t *testing.T, bits Bits, values, results []float32) {
	t.Helper()
	for start := 0; start < len(values); start += Block {
		block := values[start:min(start+Block, len(values))]
		largest, limit := 0.0, float64(bits.largestCode())
		for _, x := range block {
			if isFinite(x) {
				largest = max(largest, float64(abs(x)))
			} else {
				limit = float64(bits.largestCode() - 1)
			}
		}
		// Rounding the scale up adds at most 2^-7 of it, and the roundings in float32 add much less.
		bound := max(largest/limit, 0x1p-126) / 2 * (1 + 0x1p-7 + 0x1p-14)
		if reach := limit * float64(bits.largestScale().step()); largest > reach {
			bound = max(bound, largest-reach) // The scale is limited, so that no result overflows.
		}
		for i, x := range block {
			got := results[start+i]
			switch {
			case x != x && math.Float32bits(got) == elem.NaN32, x == got:
			case !isFinite(x) || !(math.Abs(float64(got)-float64(x)) <= bound):
				t.Fatalf("value %d is %g and became %g, with a bound of %g", start+i, x, got, bound)
			}
		}
	}
}

func TestErrorIsBoundedInEachBlock(t *testing.T) {
	withSets(t, kernelSets, func(t *testing.T, bits Bits, random *rand.Rand) {
		for trial := range 20 {
			values := finiteValues(random, bits, testCount)
			if trial%4 == 0 {
				sprinkle(random, values, math.MaxFloat32, -math.MaxFloat32)
			}
			checkError(t, bits, values, unpack(bits, pack(bits, values), testCount))
		}
	})
}

func TestInfinitiesAndNaNSurviveAndSpareTheirNeighbours(t *testing.T) {
	withSets(t, kernelSets, func(t *testing.T, bits Bits, random *rand.Rand) {
		for range 20 {
			values := finiteValues(random, bits, testCount)
			for range 10 {
				sprinkle(random, values, infinity, -infinity, math.Float32frombits(0xffc00123), math.MaxFloat32)
			}
			checkError(t, bits, values, unpack(bits, pack(bits, values), testCount))
		}
	})
}

func TestOppositeInfinitiesSumToNaN(t *testing.T) {
	withSets(t, kernelSets, func(t *testing.T, bits Bits, _ *rand.Rand) {
		a, b := pack(bits, []float32{infinity, infinity, -infinity, 31: 0}), pack(bits, []float32{-infinity, 1, -infinity, 31: 0})
		job := Job{Bits: bits, Type: elem.Float32, Count: Block, Inputs: []unsafe.Pointer{pointer(a), pointer(b)}, Packed: true, Out: pointer(a)}
		job.Pack()
		if got := unpack(bits, a, Block); math.Float32bits(got[0]) != elem.NaN32 || got[1] != infinity || got[2] != -infinity || got[3] != 0 {
			t.Errorf("the sums are %v", got[:4])
		}
	})
}

func TestResidualIsWhatWasLost(t *testing.T) {
	withSets(t, kernelSets, func(t *testing.T, bits Bits, random *rand.Rand) {
		values := finiteValues(random, bits, testCount)
		values[testCount-1], values[testCount-2] = infinity, float32(math.NaN())
		residual, run := slices.Clone(values), make([]byte, bits.Size(testCount))
		job := packJob(bits, residual, run)
		job.Residual, job.Gain = pointer(residual), 2
		job.Pack()
		first := unpack(bits, run, testCount)
		want := make([]float32, testCount) // It stays 0 for the infinity and the NaN.
		for i := range testCount - 2 {
			want[i] = 2 * (values[i] - first[i])
		}
		if !slices.Equal(residual, want) {
			t.Fatal("after the first rounding, the residual is not the loss times the gain")
		}

		other := pack(bits, finiteValues(random, bits, testCount))
		job.Inputs, job.Packed = []unsafe.Pointer{pointer(run), pointer(other)}, true
		job.Pack()
		added, second := unpack(bits, other, testCount), unpack(bits, run, testCount)
		for i := range testCount - 2 {
			want[i] += 2 * (first[i] + added[i] - second[i])
		}
		if !slices.Equal(residual, want) {
			t.Fatal("the second rounding did not add its loss to the residual")
		}
	})
}

// Without feedback, a value under half a step would be lost every time.
func TestFeedbackLosesNothingInTheLongRun(t *testing.T) {
	withSets(t, kernelSets, func(t *testing.T, bits Bits, _ *rand.Rand) {
		const steps, small = 1000, 0.001
		source, run := make([]float32, Block), make([]byte, bits.Size(Block))
		job := packJob(bits, source, run)
		job.Residual, job.Gain = pointer(source), 1
		total := 0.0
		for range steps {
			source[0]++
			source[1] += small
			job.Pack()
			total += float64(unpack(bits, run, Block)[1])
		}
		if math.Abs(total-steps*small) > 1/float64(bits.largestCode()) {
			t.Errorf("%d steps of %g add up to %g", steps, small, total)
		}
	})
}
