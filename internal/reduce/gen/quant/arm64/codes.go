package main

import (
	"fmt"

	. "github.com/tutti-ccl/tutti/internal/reduce/gen/neon" //nolint:staticcheck // so that a kernel reads as assembly
	"github.com/tutti-ccl/tutti/internal/reduce/gen/quant"
)

func decode(bits int) {
	const sign V = 20
	const scale, seen = "R7", "R8"
	Func(fmt.Sprint("decode", bits, "NEON"), quant.Decode, 42)
	argument("sum+0", sumIn, sumOut)
	argument("codes+8", dataIn)
	argument("scales+16", scales)
	argument("blocks+24", blocks)
	Broadcast(sign, "sign+32")
	Broadcast(keep, "keep+36")
	Emit("MOVD ZR, %s", seen)
	repeat(1, func() {
		Emit("MOVHU.P 2(%s), %s", scales, scale)
		Emit("ORR %s, %s", scale, seen)
		Emit("VDUP %s, %s", scale, factor.As(S))
		SHL(S, factor, factor, 16)
		FMUL(S, factor, factor, sign)
		Load(packed[:bits/4], dataIn)
		if bits == 4 {
			SSHR(B, packed[1], packed[0], 4)
			SHL(B, packed[0], packed[0], 4)
			SSHR(B, packed[0], packed[0], 4)
		}
		for _, codes := range packed {
			SXTL(B, values[1], values[3], codes)
			SXTL(H, values[0], values[1], values[1])
			SXTL(H, values[2], values[3], values[3])
			for _, v := range values {
				SCVTF(v, v)
			}
			accumulate()
		}
	})
	Emit("MOVH %s, seen+40(FP)", seen)
	Emit("RET")
}

func encode(bits int) {
	Func(fmt.Sprint("encode", bits, "NEON"), quant.Encode, 32)
	argument("sum+0", sumIn)
	argument("codes+8", dataOut)
	argument("inverses+16", inverses)
	argument("blocks+24", blocks)
	repeat(1, func() {
		Emit("VLD1R.P 4(%s), [%s]", inverses, factor.As(S))
		for _, codes := range packed {
			Load(values, sumIn)
			for _, v := range values {
				FMUL(S, v, v, factor)
				FCVTNS(v, v)
			}
			UZP1(H, values[0], values[0], values[1])
			UZP1(H, values[2], values[2], values[3])
			UZP1(B, codes, values[0], values[2])
		}
		if bits == 4 {
			SLI(B, packed[0], packed[1], 4)
		}
		Store(packed[:bits/4], dataOut)
	})
	Emit("RET")
}

// scale takes four blocks in each turn, so that they share the two divisions. Magnitudes are compared as integers, so a NaN
// is the largest of all.
func scale() {
	const magnitude, roundUp, least, one, greatest, largest V = 20, 21, 22, 23, 24, 25
	Func("scaleNEON", quant.Scale, 41)
	argument("sum+0", sumIn)
	argument("scales+8", scales)
	argument("inverses+16", inverses)
	argument("blocks+24", blocks)
	Broadcast(factor, "limit+32")
	Broadcast(largest, "largest+36")
	Fill(S, magnitude, 0x7fffffff)
	Fill(S, roundUp, 0xffff)
	Fill(S, least, quant.LeastScale)
	Fill(S, one, 0x3f800000)
	Fill(S, greatest, 0)
	partial := Registers(8, 4) // each block's four candidates
	repeat(len(partial), func() {
		for _, p := range partial {
			Load(values, sumIn)
			Load(operands, sumIn)
			AND(B, p, values[0], magnitude)
			for _, v := range Registers(values[1], 7) {
				AND(B, v, v, magnitude)
				UMAX(S, p, p, v)
			}
		}
		s := partial[0]
		UMAXP(S, s, s, partial[1])
		UMAXP(S, partial[2], partial[2], partial[3])
		UMAXP(S, s, s, partial[2])
		FDIV(S, s, s, factor)
		ADD(S, s, s, roundUp)
		USHR(S, s, s, 16)
		UMAX(S, s, s, least)
		UMAX(S, greatest, greatest, s)
		UZP1(H, mask, s, s)
		Emit("FMOVD.P F%d, 8(%s)", mask, scales)
		SHL(S, s, s, 16)
		FDIV(S, s, one, s)
		Store(partial[:1], inverses)
	})
	CMHI(S, mask, greatest, largest)
	UMAXP(S, mask, mask, mask)
	Emit("VMOV V%d.D[0], R7", mask)
	Emit("CMP ZR, R7")
	Emit("CSET EQ, R7")
	Emit("MOVB R7, fit+40(FP)")
	Emit("RET")
}
