package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"

	"github.com/tutti-ccl/tutti/internal/reduce/gen/avx"
	"github.com/tutti-ccl/tutti/internal/reduce/gen/table"
)

type (
	vector      = avx.Vector
	instruction = func(...Op)
)

// elementType says how one type moves between memory and accumulators of one width, and how those combine.
type elementType struct {
	name       string
	width      avx.Width
	reductions []string
	codec      func(avx.Width) codec
	integer    map[string]func(v, acc vector)
	float      *floatLanes
}

// elementTypes lists the kernels of one width. AVX-512 has only the sums of the floats that models use, since they gain
// the most for the code that they add.
func elementTypes(w avx.Width) []elementType {
	if w == avx.AVX512 {
		sum := []string{"Sum"}
		return []elementType{
			{name: "Float32", width: w, reductions: sum, codec: plain, float: singles},
			{name: "Float16", width: w, reductions: sum, codec: float16, float: singles},
			{name: "BFloat16", width: w, reductions: sum, codec: bfloat16, float: singles},
		}
	}
	return []elementType{
		integerType("Int8", VPADDB, nil, simple(VPMINSB), simple(VPMAXSB)),
		integerType("Uint8", VPADDB, nil, simple(VPMINUB), simple(VPMAXUB)),
		integerType("Int16", VPADDW, VPMULLW, simple(VPMINSW), simple(VPMAXSW)),
		integerType("Uint16", VPADDW, VPMULLW, simple(VPMINUW), simple(VPMAXUW)),
		integerType("Int32", VPADDD, VPMULLD, simple(VPMINSD), simple(VPMAXSD)),
		integerType("Uint32", VPADDD, VPMULLD, simple(VPMINUD), simple(VPMAXUD)),
		integerType("Int64", VPADDQ, nil, select64(false, false), select64(false, true)),
		integerType("Uint64", VPADDQ, nil, select64(true, false), select64(true, true)),
		floatType("Float32", singles, plain),
		floatType("Float64", doubles, plain),
		floatType("Float16", singles, float16),
		floatType("BFloat16", singles, bfloat16),
	}
}

func integerType(name string, add, mul instruction, least, greatest func(v, acc vector)) elementType {
	t := elementType{
		name: name, width: avx.AVX2, codec: plain,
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

func floatType(name string, lanes *floatLanes, codec func(avx.Width) codec) elementType {
	return elementType{
		name: name, width: avx.AVX2, codec: codec, float: lanes,
		reductions: []string{"Sum", "Prod", "Min", "Max", table.Weighted},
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
			sign := avx.Data(1<<63, 1<<63, 1<<63, 1<<63)
			VPXOR(sign, v, a)
			VPXOR(sign, acc, b)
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
	nans, other := avx.AVX2.Unordered(f.compare, v, acc), YMM()
	f.max(acc, v, other)
	f.max(v, acc, acc)
	VANDPS(other, acc, acc)
	VORPS(nans, acc, acc)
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
