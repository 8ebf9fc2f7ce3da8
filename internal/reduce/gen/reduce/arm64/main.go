// Command arm64 writes package reduce's NEON kernels, their Go declarations and the table that indexes them. Run it with
// go generate.
package main

import (
	. "github.com/tutti-ccl/tutti/internal/reduce/gen/neon" //nolint:staticcheck // so that a kernel reads as assembly
	"github.com/tutti-ccl/tutti/internal/reduce/gen/table"
)

// elementType says how one type moves between memory and accumulators, and how those combine.
type elementType struct {
	name       string
	lanes      Lanes   // of an accumulator
	nan        uint64  // the accumulator's canonical NaN, or 0 for an integer
	narrow     *Narrow // nil if the accumulators have the type itself
	reductions []reduction
}

type reduction struct {
	op      string
	combine Binary
}

func main() {
	kernels := table.New("NEON")
	for _, t := range []elementType{
		integerType("Int8", B, MUL, SMIN, SMAX),
		integerType("Uint8", B, MUL, UMIN, UMAX),
		integerType("Int16", H, MUL, SMIN, SMAX),
		integerType("Uint16", H, MUL, UMIN, UMAX),
		integerType("Int32", S, MUL, SMIN, SMAX),
		integerType("Uint32", S, MUL, UMIN, UMAX),
		integerType("Int64", D, nil, select64(CMGT, BIT), select64(CMGT, BIF)),
		integerType("Uint64", D, nil, select64(CMHI, BIT), select64(CMHI, BIF)),
		floatType("Float32", S, nil),
		floatType("Float64", D, nil),
		floatType("Float16", S, Float16),
		floatType("BFloat16", S, BFloat16),
	} {
		for _, r := range t.reductions {
			kernels.Add(t.name, r.op, func(name string) { kernel(name, t, r) })
		}
	}
	Write("..", "reduce")
	table.Write("../table_arm64.go", kernels)
}

func integerType(name string, lanes Lanes, mul, least, greatest Binary) elementType {
	reductions := []reduction{{"Sum", ADD}, {"Min", least}, {"Max", greatest}, {"And", AND}, {"Or", ORR}, {"Xor", EOR}}
	if mul != nil {
		reductions = append(reductions, reduction{"Prod", mul})
	}
	return elementType{name: name, lanes: lanes, reductions: reductions}
}

func floatType(name string, lanes Lanes, narrow *Narrow) elementType {
	return elementType{
		name: name, lanes: lanes, narrow: narrow,
		nan:        map[Lanes]uint64{S: 0x7fc00000, D: 0x7ff80000_00000000}[lanes],
		reductions: []reduction{{"Sum", FADD}, {"Prod", FMUL}, {"Min", FMIN}, {"Max", FMAX}, {table.Weighted, FADD}},
	}
}

// select64 stands in for the 64-bit minimum and maximum that NEON lacks. Its destination must be its first source.
func select64(greater, insert Binary) Binary {
	return func(l Lanes, acc, _, v V) {
		greater(l, mask, acc, v)
		insert(l, acc, v, mask)
	}
}
