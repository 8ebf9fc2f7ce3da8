package avx

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// BFloat16Rounder loads two constants, and returns a function that uses them. That function rounds each float32 so that its
// high half is the nearest bfloat16, with ties to even. Any NaN must be the canonical one.
func (w Width) BFloat16Rounder() func(Vector) {
	one, underHalf := w.Fill32(1), w.Fill32(0x7fff)
	return func(v Vector) {
		tie := w.Apply(VPSRLD, Imm(16), v)
		VANDPS(one, tie, tie)
		VPADDD(underHalf, v, v)
		VPADDD(tie, v, v)
	}
}

// RoundToFloat16 returns one vector with the float16s that are nearest to the float32s of two.
func (w Width) RoundToFloat16(low, high Vector) Vector {
	packed, upper := w.New(), w.Half()
	VCVTPS2PH(Imm(0), high, upper)
	if w == AVX512 {
		VCVTPS2PH(Imm(0), low, packed.AsY())
		VINSERTI64X4(Imm(1), upper, packed, packed)
	} else {
		VCVTPS2PH(Imm(0), low, packed.AsX())
		VINSERTI128(Imm(1), upper, packed, packed)
	}
	return packed
}

// InPairs turns a function that narrows two vectors into one that narrows any even number.
func InPairs(narrow func(first, second Vector) Vector) func([]Vector) []Vector {
	return func(wide []Vector) (packed []Vector) {
		for i := 0; i < len(wide); i += 2 {
			packed = append(packed, narrow(wide[i], wide[i+1]))
		}
		return packed
	}
}
