// Command amd64 writes package quant's AVX2 and AVX-512 kernels and their Go declarations. Run it with go generate.
package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/tutti-ccl/tutti/internal/reduce/gen/avx"
	"github.com/tutti-ccl/tutti/internal/reduce/gen/quant"
)

type vector = avx.Vector

// sumBytes is the size of a block of float32.
const sumBytes = 4 * quant.Block

// A generator emits the kernels of one width.
type generator struct{ avx.Width }

func main() {
	ConstraintExpr("amd64")
	for _, g := range []generator{{avx.AVX2}, {avx.AVX512}} {
		for _, t := range g.elementTypes() {
			g.add(t)
			g.store(t)
			g.residual(t)
		}
		for _, bits := range []int{8, 4} {
			g.decode(bits)
			g.encode(bits)
		}
		g.scale()
	}
	TEXT("fence", NOSPLIT, "func()")
	SFENCE()
	RET()
	Generate()
}

func (g generator) begin(name, signature string) {
	TEXT(name+g.String(), NOSPLIT, "func"+signature)
}

// lanes returns the number of float32 in a vector.
func (g generator) lanes() int { return int(g.Width) / 4 }

// each returns a block, and gets each of its vectors from the index of that vector's first value.
func (g generator) each(get func(value int) vector) (block []vector) {
	for value := 0; value < quant.Block; value += g.lanes() {
		block = append(block, get(value))
	}
	return block
}

// broadcast puts an argument of 32 bits in every lane.
func (g generator) broadcast(name string) vector {
	argument, err := Param(name).Resolve()
	if err != nil {
		panic(err)
	}
	return g.Apply(VBROADCASTSS, argument.Addr)
}

// accumulate adds the products of a block and a factor to the sums, of which it keeps only the bits in keep.
func (g generator) accumulate(sum cursor, block []vector, factor, keep vector) {
	for i, v := range block {
		VMULPS(factor, v, v)
		VADDPS(g.Apply(VANDPS, sum.Offset(i*int(g.Width)), keep), v, v)
	}
	avx.StoreAll(VMOVUPS, block, sum.Mem)
}

// A cursor is an argument that points at an array, and moves by stride bytes in each turn of a loop.
type cursor struct {
	Mem
	stride int
}

func walk(name string, stride int) cursor {
	return cursor{Mem{Base: Load(Param(name), GP64())}, stride}
}

// repeat emits a loop that takes step blocks in each turn, until none is left.
func repeat(label string, blocks reg.Register, step int, cursors []cursor, body func()) {
	avx.Loop(label)
	body()
	for _, c := range cursors {
		ADDQ(U32(c.stride), c.Base)
	}
	SUBQ(U32(step), blocks)
	JG(LabelRef(label))
}

// eachBlock emits the usual loop, over the argument named blocks.
func eachBlock(cursors []cursor, body func()) {
	repeat("block", Load(Param("blocks"), GP64()), 1, cursors, body)
}

func end() {
	VZEROUPPER()
	RET()
}
