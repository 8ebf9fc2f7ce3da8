package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type (
	vector      = reg.VecVirtual
	instruction = func(...Op)
)

// weighted is the one kernel behind both Avg and ScaledSum.
const weighted = "Weighted"

// elementType says how one type moves between memory and accumulators, and how those combine.
type elementType struct {
	name       string
	reductions []string
	load       func(from Mem) []vector
	pack       func(acc []vector) []vector
	integer    map[string]func(v, acc vector)
	float      *floatLanes
}

func elementTypes() []elementType {
	return []elementType{
		integerType("Int8", VPADDB, nil, simple(VPMINSB), simple(VPMAXSB)),
		integerType("Uint8", VPADDB, nil, simple(VPMINUB), simple(VPMAXUB)),
		integerType("Int16", VPADDW, VPMULLW, simple(VPMINSW), simple(VPMAXSW)),
		integerType("Uint16", VPADDW, VPMULLW, simple(VPMINUW), simple(VPMAXUW)),
		integerType("Int32", VPADDD, VPMULLD, simple(VPMINSD), simple(VPMAXSD)),
		integerType("Uint32", VPADDD, VPMULLD, simple(VPMINUD), simple(VPMAXUD)),
		integerType("Int64", VPADDQ, nil, select64(false, false), select64(false, true)),
		integerType("Uint64", VPADDQ, nil, select64(true, false), select64(true, true)),
		floatType("Float32", singles, loadPlain, packPlain),
		floatType("Float64", doubles, loadPlain, packPlain),
		floatType("Float16", singles, loadFloat16, packFloat16),
		floatType("BFloat16", singles, loadBFloat16, packBFloat16),
	}
}

func integerType(name string, add, mul instruction, least, greatest func(v, acc vector)) elementType {
	t := elementType{
		name: name, load: loadPlain, pack: packPlain,
		reductions: []string{"Sum", "Min", "Max", "And", "Or", "Xor"},
		integer: map[string]func(v, acc vector){
			"Sum": simple(add), "Prod": simple(mul), "Min": least, "Max": greatest,
			"And": func(v, acc vector) { VPAND(v, acc, acc) },
			"Or":  func(v, acc vector) { VPOR(v, acc, acc) },
			"Xor": func(v, acc vector) { VPXOR(v, acc, acc) },
		},
	}
	if mul != nil {
		t.reductions = append(t.reductions, "Prod")
	}
	return t
}

func floatType(name string, lanes *floatLanes, load func(Mem) []vector, pack func([]vector) []vector) elementType {
	return elementType{
		name: name, load: load, pack: pack, float: lanes,
		reductions: []string{"Sum", "Prod", "Min", "Max", weighted},
	}
}

func (t elementType) combiner(op string) func(v, acc vector) {
	switch {
	case t.float == nil:
		return t.integer[op]
	case op == "Prod":
		return simple(t.float.mul)
	case op == "Min":
		return t.float.least
	case op == "Max":
		return t.float.greatest
	}
	return simple(t.float.add)
}

// broadcast fills the accumulator's lanes with the float64 at from.
func (t elementType) broadcast(from Mem) vector {
	v := YMM()
	if t.float == doubles {
		VBROADCASTSD(from, v)
		return v
	}
	x := XMM()
	VMOVSD(from, x)
	VCVTSD2SS(x, x, x)
	VBROADCASTSS(x, v)
	return v
}

func simple(op instruction) func(v, acc vector) {
	return func(v, acc vector) { op(v, acc, acc) }
}

// select64 stands in for the 64-bit minimum and maximum that AVX2 lacks.
func select64(unsigned, greatest bool) func(v, acc vector) {
	return func(v, acc vector) {
		a, b := v, acc
		if unsigned {
			a, b = YMM(), YMM()
			VPXOR(constant(1<<63), v, a)
			VPXOR(constant(1<<63), acc, b)
		}
		if greatest {
			a, b = b, a
		}
		replace := YMM()
		VPCMPGTQ(a, b, replace)
		VBLENDVPD(replace, v, acc, acc)
	}
}

// floatLanes holds the instructions for one width of accumulator.
type floatLanes struct {
	add, sub, mul, div, min, max, compare instruction
	nan                                   uint64
}

var (
	singles = &floatLanes{VADDPS, VSUBPS, VMULPS, VDIVPS, VMINPS, VMAXPS, VCMPPS, 0x7fc00000_7fc00000}
	doubles = &floatLanes{VADDPD, VSUBPD, VMULPD, VDIVPD, VMINPD, VMAXPD, VCMPPD, 0x7ff80000_00000000}
)

func (f *floatLanes) unordered(a, b vector) vector {
	mask := YMM()
	f.compare(Imm(3), a, b, mask)
	return mask
}

// least takes the minimum both ways round. The instruction returns a fixed
// operand for NaNs and zeros, so the OR keeps a NaN and a negative zero.
func (f *floatLanes) least(v, acc vector) {
	other := YMM()
	f.min(acc, v, other)
	f.min(v, acc, acc)
	VORPS(other, acc, acc)
}

// greatest mirrors least: the AND keeps a positive zero, and the mask is itself a NaN.
func (f *floatLanes) greatest(v, acc vector) {
	nans, other := f.unordered(v, acc), YMM()
	f.max(acc, v, other)
	f.max(v, acc, acc)
	VANDPS(other, acc, acc)
	VORPS(nans, acc, acc)
}

// canonicalize first looks for a NaN in the whole block, since blending would cost more than the arithmetic did.
func (f *floatLanes) canonicalize(acc []vector) {
	nans := f.unordered(acc[0], acc[1])
	for i := 2; i < len(acc); i += 2 {
		VORPS(f.unordered(acc[i], acc[i+1]), nans, nans)
	}
	VTESTPS(nans, nans)
	JZ(LabelRef("canonical"))
	for _, v := range acc {
		VBLENDVPS(f.unordered(v, v), constant(f.nan), v, v)
	}
	Label("canonical")
}

// divideOrLeave divides, unless a sum is not finite: the portable code handles those.
func (f *floatLanes) divideOrLeave(acc []vector, divisor vector, leave LabelRef) {
	var seen vector
	for _, v := range acc {
		zeroIfFinite := YMM()
		f.sub(v, v, zeroIfFinite)
		if seen != nil {
			VORPS(seen, zeroIfFinite, zeroIfFinite)
		}
		seen = zeroIfFinite
	}
	VPTEST(seen, seen)
	JNZ(leave)
	for _, v := range acc {
		f.div(divisor, v, v)
	}
}

func loadEach(from Mem, stride int, load instruction) []vector {
	block := make([]vector, accumulators)
	for i := range block {
		block[i] = YMM()
		load(from.Offset(i*stride), block[i])
	}
	return block
}

func loadPlain(from Mem) []vector     { return loadEach(from, vectorBytes, move) }
func packPlain(acc []vector) []vector { return acc }
func loadFloat16(from Mem) []vector   { return loadEach(from, vectorBytes/2, VCVTPH2PS) }

func packFloat16(acc []vector) (packed []vector) {
	for i := 0; i < len(acc); i += 2 {
		low, high := YMM(), XMM()
		VCVTPS2PH(Imm(0), acc[i], low.AsX())
		VCVTPS2PH(Imm(0), acc[i+1], high)
		VINSERTI128(Imm(1), high, low, low)
		packed = append(packed, low)
	}
	return packed
}

// loadBFloat16 puts even elements in one accumulator and odd ones in the next, which needs no shuffle.
func loadBFloat16(from Mem) (block []vector) {
	for i := range accumulators / 2 {
		even, odd := YMM(), YMM()
		VMOVDQU(from.Offset(i*vectorBytes), odd)
		VPSLLD(Imm(16), odd, even)
		VPAND(constant(0xffff0000_ffff0000), odd, odd)
		block = append(block, even, odd)
	}
	return block
}

func packBFloat16(acc []vector) (packed []vector) {
	for _, v := range acc {
		tie := YMM()
		VPSRLD(Imm(16), v, tie)
		VPAND(constant(0x00000001_00000001), tie, tie)
		VPADDD(constant(0x00007fff_00007fff), v, v)
		VPADDD(tie, v, v)
	}
	for i := 0; i < len(acc); i += 2 {
		even, odd := acc[i], acc[i+1]
		VPSRLD(Imm(16), even, even)
		VPBLENDW(Imm(0xaa), odd, even, even)
		packed = append(packed, even)
	}
	return packed
}

var constants = map[uint64]Mem{}

// constant returns a vector in memory whose every 64 bits hold pattern.
func constant(pattern uint64) Mem {
	if _, ok := constants[pattern]; !ok {
		constants[pattern] = GLOBL(fmt.Sprintf("lanes%016x", pattern), RODATA|NOPTR)
		for offset := 0; offset < vectorBytes; offset += 8 {
			DATA(offset, U64(pattern))
		}
	}
	return constants[pattern]
}
