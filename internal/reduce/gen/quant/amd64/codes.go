package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/tutti-ccl/tutti/internal/reduce/gen/avx"
	"github.com/tutti-ccl/tutti/internal/reduce/gen/quant"
)

func walkCodes(bits int) cursor { return walk("codes", quant.Block*bits/8) }

func (g generator) decode(bits int) {
	g.begin(fmt.Sprint("decode", bits), quant.Decode)
	sum, codes, scales := walk("sum", sumBytes), walkCodes(bits), walk("scales", 2)
	sign, keep := g.broadcast("sign"), g.broadcast("keep")
	seen := GP16()
	XORW(seen, seen)
	eachBlock([]cursor{sum, codes, scales}, func() {
		ORW(scales.Mem, seen)
		step := g.Apply(VPBROADCASTW, scales.Mem)
		VPSLLD(Imm(16), step, step)
		VMULPS(sign, step, step)
		block := g.loadCodes(bits, codes)
		for _, v := range block {
			VCVTDQ2PS(v, v)
		}
		g.accumulate(sum, block, step, keep)
	})
	Store(seen, ReturnIndex(0))
	end()
}

// loadCodes returns a block's codes as int32.
func (g generator) loadCodes(bits int, codes cursor) []vector {
	var low, high []vector
	for at := 0; at < codes.stride; at += g.lanes() {
		v := g.Apply(VPMOVSXBD, codes.Offset(at))
		if bits == 4 {
			high = append(high, g.Apply(VPSRAD, Imm(4), v))
			VPSLLD(Imm(28), v, v)
			VPSRAD(Imm(28), v, v)
		}
		low = append(low, v)
	}
	return append(low, high...)
}

func (g generator) encode(bits int) {
	g.begin(fmt.Sprint("encode", bits), quant.Encode)
	sum, codes, inverses := walk("sum", sumBytes), walkCodes(bits), walk("inverses", 4)
	storeBytes := g.byteStorer()
	var lowBits vector
	if bits == 4 {
		lowBits = g.Fill32(0xf)
	}
	eachBlock([]cursor{sum, codes, inverses}, func() {
		inverse := g.Apply(VBROADCASTSS, inverses.Mem)
		block := g.each(func(value int) vector { return g.Apply(VCVTPS2DQ, g.Apply(VMULPS, sum.Offset(4*value), inverse)) })
		if bits == 4 {
			low, high := block[:len(block)/2], block[len(block)/2:]
			for i, v := range low {
				VANDPS(lowBits, v, v)
				VORPS(g.Apply(VPSLLD, Imm(4), high[i]), v, v)
			}
			block = low
		}
		storeBytes(block, codes.Mem)
	})
	end()
}

// byteStorer returns what stores 16 or 32 lanes as bytes. Each lane must be in the range of an int8.
func (g generator) byteStorer() func(lanes []vector, to Mem) {
	if g.Width == avx.AVX512 {
		return func(lanes []vector, to Mem) {
			for i, v := range lanes {
				bytes := XMM()
				VPMOVDB(v, bytes)
				VMOVUPS(bytes, to.Offset(16*i))
			}
		}
	}
	// Packing works within 128 bits, so it leaves all the vectors' low halves before their high halves.
	halvesInTurn := g.Apply(VPMOVZXBD, avx.Data(0x07_03_06_02_05_01_04_00))
	return func(lanes []vector, to Mem) {
		words := avx.InPairs(func(a, b vector) vector { return g.Apply(VPACKSSDW, b, a) })(lanes)
		bytes := g.Apply(VPACKSSWB, words[len(words)-1], words[0])
		VPERMD(bytes, halvesInTurn, bytes)
		if len(words) == 1 {
			VMOVUPS(bytes.AsX(), to)
		} else {
			VMOVUPS(bytes, to)
		}
	}
}

// scale takes as many blocks in each turn as a vector has lanes, so that they share the two divisions.
func (g generator) scale() {
	g.begin("scale", quant.Scale)
	sum, scales, inverses := walk("sum", g.lanes()*sumBytes), walk("scales", g.lanes()*2), walk("inverses", g.lanes()*4)
	limit, magnitude := g.broadcast("limit"), g.Fill32(0x7fffffff)
	roundUp, least, one := g.Fill32(0xffff), g.Fill32(quant.LeastScale), g.Fill32(0x3f800000)
	greatest := g.Fill32(0)
	repeat("group", Load(Param("blocks"), GP64()), g.lanes(), []cursor{sum, scales, inverses}, func() {
		s := g.largestOfEach(sum.Mem, g.lanes(), magnitude)
		VDIVPS(limit, s, s)
		VPADDD(roundUp, s, s)
		VPSRLD(Imm(16), s, s)
		VPMAXUD(least, s, s)
		VPMAXUD(s, greatest, greatest)
		if g.Width == avx.AVX512 {
			VPMOVDW(s, scales.Mem)
		} else {
			words := XMM()
			VEXTRACTI128(Imm(1), s, words)
			VPACKUSDW(words, s.AsX(), words)
			VMOVUPS(words, scales.Mem)
		}
		VMOVUPS(g.Apply(VDIVPS, g.Apply(VPSLLD, Imm(16), s), one), inverses.Mem)
	})
	if g.Width == avx.AVX512 {
		over := K()
		VPCMPGTD(g.broadcast("largest"), greatest, over)
		KORTESTW(over, over)
	} else {
		over := g.Apply(VPCMPGTD, g.broadcast("largest"), greatest)
		VPTEST(over, over)
	}
	SETEQ(reg.AL)
	Store(reg.AL, ReturnIndex(0))
	end()
}

// largestOfEach looks for the largest magnitude in each of some blocks, whose number is a power of two. Each lane of the result
// covers a part of one block, and with as many blocks as lanes, lane i covers all of block i. Magnitudes are compared as
// integers, so a NaN is the largest of all.
func (g generator) largestOfEach(sum Mem, blocks int, magnitude vector) vector {
	if blocks == 1 {
		largest := g.Apply(VANDPS, sum, magnitude)
		for at := int(g.Width); at < sumBytes; at += int(g.Width) {
			VPMAXUD(g.Apply(VANDPS, sum.Offset(at), magnitude), largest, largest)
		}
		return largest
	}
	a := g.largestOfEach(sum, blocks/2, magnitude)
	b := g.largestOfEach(sum.Offset(blocks/2*sumBytes), blocks/2, magnitude)
	x, y := g.New(), g.New()
	switch {
	case blocks == 2:
		VPUNPCKLDQ(b, a, x)
		VPUNPCKHDQ(b, a, y)
	case blocks == 4:
		VPUNPCKLQDQ(b, a, x)
		VPUNPCKHQDQ(b, a, y)
	case g.Width == avx.AVX512:
		VSHUFI32X4(Imm(0b10_00_10_00), b, a, x)
		VSHUFI32X4(Imm(0b11_01_11_01), b, a, y)
	default:
		VPERM2I128(Imm(0x20), b, a, x)
		VPERM2I128(Imm(0x31), b, a, y)
	}
	return g.Apply(VPMAXUD, x, y)
}
