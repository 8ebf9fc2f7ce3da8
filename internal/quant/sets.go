package quant

import "github.com/tutti-ccl/tutti/internal/elem"

//go:generate go run -C ../reduce/gen ./quant/amd64 -out ../../quant/kernels_amd64.s -stubs ../../quant/kernels_amd64.go -pkg quant
//go:generate go run -C ../reduce/gen ./quant/arm64

// A kernelSet is the vector kernels of one instruction set. Each takes one or more whole blocks.
//
// Where a kernel has the argument keep, it is either addTo or replace, and says what becomes of the values already there.
type kernelSet struct {
	name     string
	elements [elem.Limit]elementKernels
	codes    [9]codeKernels // by Bits

	// scale finds each block's scale and its inverse. The limit is L. It reports false unless every scale is at most largest
	// without being limited to that, which also rules out infinities and NaN. It may go on to a multiple of scaleGroup blocks.
	scale func(sum *float32, scales *uint16, inverses *float32, blocks int, limit float32, largest uint32) (fit bool)
	// fence orders non-temporal stores before later ones. It is nil if the kernels make none.
	fence func()
}

type elementKernels struct {
	// add adds the elements, times the weight, to the sum.
	add func(sum *float32, elements *byte, blocks int, weight float32, keep uint32)
	// store rounds the sum to elements. If nonTemporal is set, they must start at a cache line.
	store func(sum *float32, elements *byte, blocks int, nonTemporal bool)
	// residual adds what was lost, times the gain, to the elements. A result whose magnitude is not at most largest becomes 0.
	residual func(lost *float32, elements *byte, blocks int, gain float32, keep uint32, largest float32)
}

type codeKernels struct {
	// decode adds the values of blocks, times a sign of ±1, to the sum. It returns the OR of their scales, and the sum is
	// wrong if that has the mark notFinite.
	decode func(sum *float32, codes *byte, scales *uint16, blocks int, sign float32, keep uint32) (seen uint16)
	// encode writes the codes. It need not limit them to ±L: with a scale that fits, no product reaches L + 1/2.
	encode func(sum *float32, codes *byte, inverses *float32, blocks int)
}

// These are masks for the bits of a float.
const (
	addTo   uint32 = 0xffffffff
	replace uint32 = 0
)

// scaleGroup is the most blocks that a scale kernel takes at a time.
const scaleGroup = 16

// kernelSets lists the sets that this processor can run, with the fastest last. The first is nil, for the portable code.
var kernelSets = append([]*kernelSet{nil}, vectorSets()...)

// kernels is the set in use. Outside tests it is written only at start-up.
var kernels = kernelSets[len(kernelSets)-1]
