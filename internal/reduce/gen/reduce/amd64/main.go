// Command amd64 writes package reduce's AVX2 and AVX-512 kernels, their Go declarations and the tables that index them.
// Run it with go generate.
package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/tutti-ccl/tutti/internal/reduce/gen/avx"
	"github.com/tutti-ccl/tutti/internal/reduce/gen/table"
)

func main() {
	ConstraintExpr("amd64")
	var tables []*table.Table
	for _, w := range []avx.Width{avx.AVX2, avx.AVX512} {
		kernels := table.New(w.String())
		for _, t := range elementTypes(w) {
			for _, op := range t.reductions {
				kernels.Add(t.name, op, func(name string) { kernel(name, t, op) })
			}
			if t.float == singles {
				pairKernel(t)
			}
		}
		copyKernel(w)
		tables = append(tables, kernels)
	}
	hasF16C()
	Generate()
	table.Write("../table_amd64.go", tables...)
}

// hasF16C emits a test for the float16 conversions, which golang.org/x/sys/cpu does not report.
func hasF16C() {
	TEXT("hasF16C", NOSPLIT, "func() bool")
	MOVL(U32(1), reg.EAX)
	XORL(reg.ECX, reg.ECX)
	CPUID()
	SHRL(Imm(29), reg.ECX)
	ANDL(Imm(1), reg.ECX)
	Store(reg.CL, ReturnIndex(0))
	RET()
}
