// Command arm64 writes package quant's NEON kernels and their Go declarations. Run it with go generate.
package main

import (
	. "github.com/tutti-ccl/tutti/internal/reduce/gen/neon" //nolint:staticcheck // so that a kernel reads as assembly
)

// These are the general registers. Loads and stores advance them, so an array that is both read and written has two.
const sumIn, sumOut, dataIn, dataOut, scales, inverses, blocks = "R0", "R1", "R2", "R3", "R4", "R5", "R6"

// A kernel works on half a block at a time, which is in values.
var values, operands, packed = Registers(0, 4), Registers(4, 4), Registers(8, 2)

// These vector registers have the same use in every kernel. V20 to V27 are each kernel's own.
const factor, keep, mask V = 16, 17, 18

func main() {
	for _, t := range []elementType{{"Float32", nil}, {"Float16", Float16}, {"BFloat16", BFloat16}} {
		t.add()
		t.store()
		t.residual()
	}
	for _, bits := range []int{8, 4} {
		decode(bits)
		encode(bits)
	}
	scale()
	Write("../../quant", "quant")
}

// argument loads a function's argument of 64 bits into some registers.
func argument(name string, registers ...string) {
	for _, r := range registers {
		Emit("MOVD %s(FP), %s", name, r)
	}
}

// repeat emits a loop that takes step from the register blocks in each turn, until none is left.
func repeat(step int, body func()) {
	Label("loop")
	body()
	Emit("SUBS $%d, %s", step, blocks)
	Emit("BGT loop")
}

// accumulate adds the values times the factor to the next sums, of which it keeps only the bits in keep.
func accumulate() {
	Load(operands, sumIn)
	for i, v := range values {
		FMUL(S, v, v, factor)
		AND(B, operands[i], operands[i], keep)
		FADD(S, v, v, operands[i])
	}
	Store(values, sumOut)
}
