package main

import (
	. "github.com/tutti-ccl/tutti/internal/reduce/gen/neon" //nolint:staticcheck // so that a kernel reads as assembly
	"github.com/tutti-ccl/tutti/internal/reduce/gen/quant"
)

type elementType struct {
	name   string
	narrow *Narrow // nil for float32
}

// begin starts a kernel whose first arguments are an array of float32, the elements and the number of blocks.
func (t elementType) begin(name, signature string, argumentBytes int, floats string) {
	Func(name+t.name+"NEON", signature, argumentBytes)
	argument(floats+"+0", sumIn, sumOut)
	argument("elements+8", dataIn, dataOut)
	argument("blocks+16", blocks)
	t.narrow.Prepare()
}

// eachHalfBlock emits the rest of the kernel.
func eachHalfBlock(body func()) {
	Emit("LSL $1, %s", blocks)
	repeat(1, body)
	Emit("RET")
}

func (t elementType) add() {
	t.begin("add", quant.Add, 32, "sum")
	Broadcast(factor, "weight+24")
	Broadcast(keep, "keep+28")
	eachHalfBlock(func() {
		t.narrow.Load(values, packed, dataIn)
		accumulate()
	})
}

// store makes only ordinary stores.
func (t elementType) store() {
	const nan V = 20
	t.begin("store", quant.Store, 25, "sum")
	Fill(S, nan, 0x7fc00000)
	eachHalfBlock(func() {
		Load(values, sumIn)
		ReplaceNaNs(S, values, nan, mask)
		Store(t.narrow.Pack(packed, values), dataOut)
	})
}

func (t elementType) residual() {
	const largest V = 20
	t.begin("residual", quant.Residual, 36, "lost")
	Broadcast(factor, "gain+24")
	Broadcast(keep, "keep+28")
	Broadcast(largest, "largest+32")
	eachHalfBlock(func() {
		t.narrow.Load(values, packed, dataIn)
		Load(operands, sumIn)
		for i, v := range values {
			AND(B, v, v, keep)
			FMUL(S, operands[i], operands[i], factor)
			FADD(S, v, v, operands[i])
			FACGE(S, mask, largest, v)
			AND(B, v, v, mask)
		}
		Store(t.narrow.Pack(packed, values), dataOut)
	})
}
