package avx

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// BFloat16 converts between a vector of bfloat16 and two of float32. One of those has the even elements and the other
// the odd ones, which needs no shuffle.
type BFloat16 struct {
	width                    Width
	highHalf, one, underHalf Vector
}

// NewBFloat16 loads the constants that the conversions need.
func NewBFloat16(w Width) BFloat16 {
	return BFloat16{width: w, highHalf: w.Fill32(0xffff0000), one: w.Fill32(1), underHalf: w.Fill32(0x7fff)}
}

// Load widens the vector at from.
func (b BFloat16) Load(from Mem) (even, odd Vector) {
	odd = b.width.Apply(VMOVUPS, from)
	even = b.width.Apply(VPSLLD, Imm(16), odd)
	VANDPS(b.highHalf, odd, odd)
	return even, odd
}

// Round rounds to nearest with ties to even. Any NaN must be the canonical one. It overwrites its arguments.
func (b BFloat16) Round(even, odd Vector) Vector {
	for _, v := range []Vector{even, odd} {
		tie := b.width.Apply(VPSRLD, Imm(16), v)
		VANDPS(b.one, tie, tie)
		VPADDD(b.underHalf, v, v)
		VPADDD(tie, v, v)
	}
	VPSRLD(Imm(16), even, even)
	if b.width == AVX512 {
		VPTERNLOGD(Imm(0xf8), b.highHalf, odd, even) // even | odd&highHalf
	} else {
		VPBLENDW(Imm(0xaa), odd, even, even)
	}
	return even
}
