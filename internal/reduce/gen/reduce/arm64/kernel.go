package main

import (
	. "github.com/tutti-ccl/tutti/internal/reduce/gen/neon" //nolint:staticcheck // so that a kernel reads as assembly
	"github.com/tutti-ccl/tutti/internal/reduce/gen/table"
)

// These are the general registers.
const (
	job, at, end         = "R0", "R1", "R2"
	inputs, count, input = "R3", "R4", "R5"
	weights, out, second = "R6", "R7", "R8"
	address, temporary   = "R9", "R10"
)

// These are the vector registers.
const mask, seen, weight, divisor, nan V = 16, 17, 18, 19, 20

var accumulators, operands, packed = Registers(0, 4), Registers(4, 4), Registers(8, 2)

// kernel emits a reduce.vectorKernel. It keeps a block in registers while it walks the inputs, so each byte is loaded once
// and stored once. All its stores are ordinary ones.
func kernel(name string, t elementType, r reduction) {
	weighted := r.op == table.Weighted
	Func(name, table.Signature, 32)
	Emit("MOVD job+0(FP), %s", job)
	Emit("MOVD from+8(FP), %s", at)
	Emit("MOVD to+16(FP), %s", end)
	field(table.JobInputs, inputs)
	field(table.JobCount, count)
	field(table.JobOut, out)
	field(table.JobSecondOut, second)
	if weighted {
		field(table.JobWeights, weights)
		Emit("FMOVD %d(%s), F%d", table.JobDivisor, job, divisor)
		t.broadcast(divisor)
	} else if t.nan != 0 {
		Fill(t.lanes, nan, t.nan)
	}
	t.narrow.Prepare()

	Label("block")
	Emit("CMP %s, %s", end, at)
	Emit("BGE done")
	Emit("MOVD ZR, %s", input)
	t.loadInput(accumulators, weighted)

	Label("input")
	Emit("ADD $1, %s", input)
	Emit("CMP %s, %s", count, input)
	Emit("BGE finish")
	t.loadInput(operands, weighted)
	for i, acc := range accumulators {
		r.combine(t.lanes, acc, acc, operands[i])
	}
	Emit("B input")

	Label("finish")
	if weighted {
		t.divideOrLeave("done")
	} else if t.nan != 0 {
		ReplaceNaNs(t.lanes, accumulators, nan, mask)
	}
	results := t.narrow.Pack(packed, accumulators)
	Emit("CBZ %s, out", second)
	Emit("ADD %s, %s, %s", at, second, address)
	Store(results, address)

	Label("out")
	Emit("ADD %s, %s, %s", at, out, address)
	Store(results, address)
	Emit("ADD $%d, %s", 16*len(results), at)
	Emit("B block")

	Label("done")
	Emit("MOVD %s, ret+24(FP)", at)
	Emit("RET")
}

func field(offset int, to string) { Emit("MOVD %d(%s), %s", offset, job, to) }

// broadcast fills the lanes of v with the float64 at its start.
func (t elementType) broadcast(v V) {
	if t.lanes == D {
		Emit("VDUP V%d.D[0], %s", v, v.As(D))
		return
	}
	Emit("FCVTDS F%d, F%[1]d", v)
	Emit("VDUP V%d.S[0], %s", v, v.As(S))
}

// loadInput loads the present block of the present input.
func (t elementType) loadInput(block []V, weighted bool) {
	Emit("MOVD (%s)(%s<<3), %s", inputs, input, address)
	Emit("ADD %s, %s", at, address)
	t.narrow.Load(block, packed, address)
	if weighted {
		Emit("FMOVD (%s)(%s<<3), F%d", weights, input, weight)
		t.broadcast(weight)
		for _, v := range block {
			FMUL(t.lanes, v, v, weight)
		}
	}
}

// divideOrLeave divides, unless a sum is not finite: the portable code handles those. Only a finite x has x - x = 0.
func (t elementType) divideOrLeave(leave string) {
	FSUB(t.lanes, seen, accumulators[0], accumulators[0])
	for _, acc := range accumulators[1:] {
		FSUB(t.lanes, mask, acc, acc)
		ORR(B, seen, seen, mask)
	}
	for half := range 2 {
		Emit("VMOV V%d.D[%d], %s", seen, half, temporary)
		Emit("CBNZ %s, %s", temporary, leave)
	}
	for _, acc := range accumulators {
		FDIV(t.lanes, acc, acc, divisor)
	}
}
