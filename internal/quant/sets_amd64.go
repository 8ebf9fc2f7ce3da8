package quant

import (
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// vectorSets follows package reduce's choice of instruction set.
func vectorSets() []*kernelSet {
	switch reduce.Kernels() {
	case setAVX512.name:
		return []*kernelSet{&setAVX2, &setAVX512}
	case setAVX2.name:
		return []*kernelSet{&setAVX2}
	}
	return nil
}

var setAVX2 = kernelSet{
	name: "AVX2",
	elements: [elem.Limit]elementKernels{
		elem.Float32:  {addFloat32AVX2, storeFloat32AVX2, residualFloat32AVX2},
		elem.Float16:  {addFloat16AVX2, storeFloat16AVX2, residualFloat16AVX2},
		elem.BFloat16: {addBFloat16AVX2, storeBFloat16AVX2, residualBFloat16AVX2},
	},
	codes: [...]codeKernels{4: {decode4AVX2, encode4AVX2}, 8: {decode8AVX2, encode8AVX2}},
	scale: scaleAVX2,
	fence: fence,
}

var setAVX512 = kernelSet{
	name: "AVX-512",
	elements: [elem.Limit]elementKernels{
		elem.Float32:  {addFloat32AVX512, storeFloat32AVX512, residualFloat32AVX512},
		elem.Float16:  {addFloat16AVX512, storeFloat16AVX512, residualFloat16AVX512},
		elem.BFloat16: {addBFloat16AVX512, storeBFloat16AVX512, residualBFloat16AVX512},
	},
	codes: [...]codeKernels{4: {decode4AVX512, encode4AVX512}, 8: {decode8AVX512, encode8AVX512}},
	scale: scaleAVX512,
	fence: fence,
}
