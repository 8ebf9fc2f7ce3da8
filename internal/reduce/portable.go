package reduce

import (
	"math"
	"math/bits"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

type integer interface {
	int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64
}

type float interface{ float32 | float64 }

// batch is the number of elements that the portable kernels hold at once.
const batch = 32

// runPortable reduces the bytes [from, to) of the job in plain Go.
func (j *Job) runPortable(from, to int) {
	switch j.Type {
	case elem.Int8:
		reduceIntegers[int8](j, from, to)
	case elem.Uint8:
		reduceIntegers[uint8](j, from, to)
	case elem.Int16:
		reduceIntegers[int16](j, from, to)
	case elem.Uint16:
		reduceIntegers[uint16](j, from, to)
	case elem.Int32:
		reduceIntegers[int32](j, from, to)
	case elem.Uint32:
		reduceIntegers[uint32](j, from, to)
	case elem.Int64:
		reduceIntegers[int64](j, from, to)
	case elem.Uint64:
		reduceIntegers[uint64](j, from, to)
	case elem.Float32:
		reduceFloats(j, from, to, math.Float32frombits(elem.NaN32))
	case elem.Float64:
		reduceFloats(j, from, to, math.Float64frombits(elem.NaN64))
	case elem.Float16, elem.BFloat16:
		reduceNarrow[uint16](j, from, to)
	default:
		reduceNarrow[uint8](j, from, to)
	}
}

// window views the next batch of elements in the bytes [from, to) at base.
func window[T any](base unsafe.Pointer, from, to int) []T {
	var zero T
	return unsafe.Slice((*T)(unsafe.Add(base, from)), min(batch, (to-from)/int(unsafe.Sizeof(zero))))
}

// store writes results at byte offset at, and returns the offset after them.
func store[T any](j *Job, at int, results []T) int {
	end := at + len(results)*int(unsafe.Sizeof(results[0]))
	copy(window[T](j.Out, at, end), results)
	if j.SecondOut != nil {
		copy(window[T](j.SecondOut, at, end), results)
	}
	return end
}

// fold combines input number i into acc. Go's min and max already propagate
// NaN and order the zeros.
func fold[T integer | float](op Op, acc, input []T, i int, weight T) {
	acc = acc[:len(input)]
	switch {
	case op.Weighted() && i == 0:
		for k, x := range input {
			acc[k] = weight * x
		}
	case op.Weighted():
		for k, x := range input {
			acc[k] += T(weight * x) // the conversion forbids a fused multiply-add
		}
	case i == 0:
		copy(acc, input)
	case op == Sum:
		for k, x := range input {
			acc[k] += x
		}
	case op == Prod:
		for k, x := range input {
			acc[k] *= x
		}
	case op == Min:
		for k, x := range input {
			acc[k] = min(acc[k], x)
		}
	default:
		for k, x := range input {
			acc[k] = max(acc[k], x)
		}
	}
}

func (j *Job) weight(i int) float64 {
	if j.Op.Weighted() {
		return j.Weights[i]
	}
	return 1
}

func reduceIntegers[T integer](j *Job, from, to int) {
	var held [batch]T
	for from < to {
		acc := held[:len(window[T](j.Out, from, to))]
		if j.Op == Avg {
			for k := range acc {
				acc[k] = integerMean[T](j.Inputs, from+k*int(unsafe.Sizeof(acc[0])))
			}
		} else {
			for i, input := range j.Inputs {
				if j.Op >= And && i > 0 {
					foldBits(j.Op, acc, window[T](input, from, to))
				} else {
					fold(j.Op, acc, window[T](input, from, to), i, T(int64(j.weight(i))))
				}
			}
		}
		from = store(j, from, acc)
	}
}

func foldBits[T integer](op Op, acc, input []T) {
	for k, x := range input {
		switch op {
		case And:
			acc[k] &= x
		case Or:
			acc[k] |= x
		default:
			acc[k] ^= x
		}
	}
}

// integerMean sums in 128 bits, so that nothing overflows, and truncates toward zero.
func integerMean[T integer](inputs []unsafe.Pointer, at int) T {
	var high, low uint64
	for _, input := range inputs {
		x := *(*T)(unsafe.Add(input, at))
		var carry uint64
		low, carry = bits.Add64(low, uint64(x), 0)
		high += carry
		if x < 0 {
			high--
		}
	}
	if int64(high) >= 0 {
		mean, _ := bits.Div64(high, low, uint64(len(inputs)))
		return T(mean)
	}
	low, borrow := bits.Sub64(0, low, 0)
	mean, _ := bits.Div64(-high-borrow, low, uint64(len(inputs)))
	return -T(mean)
}

func reduceFloats[T float](j *Job, from, to int, nan T) {
	var held [batch]T
	for from < to {
		acc := held[:len(window[T](j.Out, from, to))]
		for i, input := range j.Inputs {
			fold(j.Op, acc, window[T](input, from, to), i, T(j.weight(i)))
		}
		if j.Op == Avg {
			divide(j, acc, func(input unsafe.Pointer, k int) T { return window[T](input, from, to)[k] })
		}
		for k, x := range acc {
			if x != x {
				acc[k] = nan
			}
		}
		from = store(j, from, acc)
	}
}

func reduceNarrow[T uint8 | uint16](j *Job, from, to int) {
	format := j.Type.Format()
	var held, wide [batch]float32
	var rounded [batch]T
	for from < to {
		acc := held[:len(window[T](j.Out, from, to))]
		for i, input := range j.Inputs {
			for k, x := range window[T](input, from, to) {
				wide[k] = format.Widen(uint16(x))
			}
			fold(j.Op, acc, wide[:len(acc)], i, float32(j.weight(i)))
		}
		if j.Op == Avg {
			divide(j, acc, func(input unsafe.Pointer, k int) float32 {
				return format.Widen(uint16(window[T](input, from, to)[k]))
			})
		}
		for k, x := range acc {
			rounded[k] = T(format.Round(x))
		}
		from = store(j, from, rounded[:len(acc)])
	}
}

// divide turns weighted sums into means. A sum that overflowed is made again
// from inputs scaled down by a power of two. Scaling every sum instead would
// lose the smallest values.
func divide[T float](j *Job, sums []T, element func(input unsafe.Pointer, k int) T) {
	const headroom = 1 << 20 // above any total weight
	divisor := T(j.divisor())
	for k, sum := range sums {
		if sum-sum == 0 { // the sum is finite
			sums[k] = sum / divisor
			continue
		}
		var scaled, bound T
		for i, input := range j.Inputs {
			x := element(input, k)
			scaled += T(T(j.Weights[i]/headroom) * x)
			bound = max(bound, x, -x)
		}
		// Rounding alone could carry the mean past the largest input.
		sums[k] = max(-bound, min(bound, scaled/divisor*headroom))
	}
}
