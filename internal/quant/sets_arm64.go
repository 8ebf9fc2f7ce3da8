package quant

import "github.com/tutti-ccl/tutti/internal/elem"

func vectorSets() []*kernelSet { return []*kernelSet{&setNEON} }

var setNEON = kernelSet{
	name: "NEON",
	elements: [elem.Limit]elementKernels{
		elem.Float32:  {addFloat32NEON, storeFloat32NEON, residualFloat32NEON},
		elem.Float16:  {addFloat16NEON, storeFloat16NEON, residualFloat16NEON},
		elem.BFloat16: {addBFloat16NEON, storeBFloat16NEON, residualBFloat16NEON},
	},
	codes: [...]codeKernels{4: {decode4NEON, encode4NEON}, 8: {decode8NEON, encode8NEON}},
	scale: scaleNEON,
}
