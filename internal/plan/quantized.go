package plan

import "github.com/tutti-ccl/tutti/internal/reduce"

// A quantised plan has places that are packed: they hold a run of blocks in the format of package quant. Only the scratch
// space has such places. A step's extent always counts the bytes of its elements, and Span says what those take when packed.
//
// Each rank's data is weighted when it is first packed, so every later step is a plain sum.

// Span returns the number of bytes that size bytes of elements take at a place.
func (p *Plan) Span(place *Place, size int) int {
	if place.Packed {
		return p.Bits.Size(size / p.ElementSize)
	}
	return size
}

// PackWeight returns the weight of an input that is not packed, in a reduction among that many ranks. The factors are those of a
// ScaledSum, by rank.
func PackWeight(op reduce.Op, ranks int, factors []float64, input *Input) float32 {
	switch op {
	case reduce.Avg:
		return 1 / float32(ranks)
	case reduce.ScaledSum:
		return float32(factors[input.Origin])
	}
	return 1
}

// ResidualGain undoes the weights, so that a residual is in the units of the source.
func ResidualGain(op reduce.Op, ranks int) float32 {
	if op == reduce.Avg {
		return float32(ranks)
	}
	return 1
}
