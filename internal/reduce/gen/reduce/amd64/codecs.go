package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"

	"github.com/tutti-ccl/tutti/internal/reduce/gen/avx"
)

const (
	// blockBytes is reduce.vectorBlock, the most that one turn of a loop may take from an input.
	blockBytes = 128
	// narrowAccumulators is the number of vectors into which a block of 16-bit floats widens. More would leave AVX2 short of registers.
	narrowAccumulators = 4
)

// A codec moves a block between memory and accumulators. The function that makes one also loads its constants.
type codec struct {
	load func(from Mem) []vector
	pack func(acc []vector) []vector
}

func plain(w avx.Width) codec {
	return codec{
		load: func(from Mem) (block []vector) {
			for at := 0; at < blockBytes; at += int(w) {
				block = append(block, w.Apply(VMOVUPS, from.Offset(at)))
			}
			return block
		},
		pack: func(acc []vector) []vector { return acc },
	}
}

func float16(w avx.Width) codec {
	return codec{
		load: func(from Mem) (block []vector) {
			for i := range narrowAccumulators {
				block = append(block, w.Apply(VCVTPH2PS, from.Offset(i*int(w)/2)))
			}
			return block
		},
		pack: avx.InPairs(w.RoundToFloat16),
	}
}

// bfloat16 puts even elements in one accumulator and odd ones in the next, which needs no shuffle.
func bfloat16(w avx.Width) codec {
	highHalf, round := w.Fill32(0xffff0000), w.BFloat16Rounder()
	return codec{
		load: func(from Mem) (block []vector) {
			for i := range narrowAccumulators / 2 {
				both := w.Apply(VMOVUPS, from.Offset(i*int(w)))
				block = append(block, w.Apply(VPSLLD, Imm(16), both), w.Apply(VANDPS, highHalf, both))
			}
			return block
		},
		pack: avx.InPairs(func(even, odd vector) vector {
			round(even)
			round(odd)
			VPSRLD(Imm(16), even, even)
			if w == avx.AVX512 {
				VPTERNLOGD(Imm(0xf8), highHalf, odd, even) // even | odd&highHalf
			} else {
				VPBLENDW(Imm(0xaa), odd, even, even)
			}
			return even
		}),
	}
}
