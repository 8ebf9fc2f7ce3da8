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
		pack: func(acc []vector) (packed []vector) {
			for i := 0; i < len(acc); i += 2 {
				low, high := w.New(), w.Half()
				VCVTPS2PH(Imm(0), acc[i+1], high)
				if w == avx.AVX512 {
					VCVTPS2PH(Imm(0), acc[i], low.AsY())
					VINSERTI64X4(Imm(1), high, low, low)
				} else {
					VCVTPS2PH(Imm(0), acc[i], low.AsX())
					VINSERTI128(Imm(1), high, low, low)
				}
				packed = append(packed, low)
			}
			return packed
		},
	}
}

func bfloat16(w avx.Width) codec {
	convert := avx.NewBFloat16(w)
	return codec{
		load: func(from Mem) (block []vector) {
			for i := range narrowAccumulators / 2 {
				even, odd := convert.Load(from.Offset(i * int(w)))
				block = append(block, even, odd)
			}
			return block
		},
		pack: func(acc []vector) (packed []vector) {
			for i := 0; i < len(acc); i += 2 {
				packed = append(packed, convert.Round(acc[i], acc[i+1]))
			}
			return packed
		},
	}
}
