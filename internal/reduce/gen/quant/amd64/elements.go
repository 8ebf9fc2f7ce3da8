package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"

	"github.com/tutti-ccl/tutti/internal/reduce/gen/avx"
	"github.com/tutti-ccl/tutti/internal/reduce/gen/quant"
)

// elementType says how one type becomes float32, and back.
type elementType struct {
	name  string
	size  int
	widen func(from Mem) vector
	// rounder loads constants, and returns what rounds two vectors into one. It is nil for float32.
	rounder func() func(low, high vector) vector
}

func (g generator) elementTypes() []elementType {
	return []elementType{
		{name: "Float32", size: 4, widen: func(from Mem) vector { return g.Apply(VMOVUPS, from) }},
		{
			name: "Float16", size: 2,
			widen:   func(from Mem) vector { return g.Apply(VCVTPH2PS, from) },
			rounder: func() func(low, high vector) vector { return g.RoundToFloat16 },
		},
		{
			name: "BFloat16", size: 2,
			widen:   func(from Mem) vector { return g.Apply(VPSLLD, Imm(16), g.Apply(VPMOVZXWD, from)) },
			rounder: g.bfloat16Rounder,
		},
	}
}

func (g generator) bfloat16Rounder() func(low, high vector) vector {
	round := g.BFloat16Rounder()
	var evenThenOdd vector
	if g.Width == avx.AVX512 {
		evenThenOdd = g.Apply(VPMOVZXBQ, avx.Data(0x07_05_03_01_06_04_02_00))
	}
	return func(low, high vector) vector {
		for _, v := range []vector{low, high} {
			round(v)
			VPSRLD(Imm(16), v, v)
		}
		// Packing works within 128 bits, so it leaves 64 bits of low and 64 of high in turn.
		VPACKUSDW(high, low, low)
		if g.Width == avx.AVX512 {
			return g.Apply(VPERMQ, low, evenThenOdd)
		}
		return g.Apply(VPERMQ, Imm(0b11_01_10_00), low)
	}
}

func (t elementType) walk() cursor { return walk("elements", t.size*quant.Block) }

// packer returns what turns a block into vectors of elements.
func (t elementType) packer() func(block []vector) []vector {
	if t.rounder == nil {
		return func(block []vector) []vector { return block }
	}
	return avx.InPairs(t.rounder())
}

func (g generator) load(t elementType, elements cursor) []vector {
	return g.each(func(value int) vector { return t.widen(elements.Offset(value * t.size)) })
}

// prefetchAhead is the size of a batch of float32. So the next batch is on its way from memory during the later passes over
// this one.
const prefetchAhead = 4096

func (g generator) add(t elementType) {
	g.begin("add"+t.name, quant.Add)
	sum, elements := walk("sum", sumBytes), t.walk()
	weight, keep := g.broadcast("weight"), g.broadcast("keep")
	eachBlock([]cursor{sum, elements}, func() {
		for line := 0; line < elements.stride; line += 64 {
			PREFETCHT1(elements.Offset(prefetchAhead + line))
		}
		g.accumulate(sum, g.load(t, elements), weight, keep)
	})
	end()
}

func (g generator) store(t elementType) {
	g.begin("store"+t.name, quant.Store)
	sum, elements := walk("sum", sumBytes), t.walk()
	blocks, nonTemporal := Load(Param("blocks"), GP64()), Load(Param("nonTemporal"), GP8())
	nan, pack := g.Fill32(0x7fc00000), t.packer()
	storeAll := func(label string, store func(...Op)) {
		repeat(label, blocks, 1, []cursor{sum, elements}, func() {
			block := g.each(func(value int) vector { return g.Apply(VMOVUPS, sum.Offset(4*value)) })
			g.ReplaceNaNs(VCMPPS, nan, block)
			avx.StoreAll(store, pack(block), elements.Mem)
		})
		end()
	}
	TESTB(nonTemporal, nonTemporal)
	JNZ(LabelRef("nontemporal"))
	storeAll("cached", VMOVUPS)
	storeAll("nontemporal", avx.StoreNonTemporal)
}

func (g generator) residual(t elementType) {
	g.begin("residual"+t.name, quant.Residual)
	lost, elements := walk("lost", sumBytes), t.walk()
	gain, keep, largest := g.broadcast("gain"), g.broadcast("keep"), g.broadcast("largest")
	magnitude, pack := g.Fill32(0x7fffffff), t.packer()
	eachBlock([]cursor{lost, elements}, func() {
		block := g.load(t, elements)
		for i, v := range block {
			VANDPS(keep, v, v)
			VADDPS(g.Apply(VMULPS, lost.Offset(i*int(g.Width)), gain), v, v)
			const lessOrEqual = 2
			size := g.Apply(VANDPS, magnitude, v)
			if g.Width == avx.AVX512 {
				fits := K()
				VCMPPS(Imm(lessOrEqual), largest, size, fits)
				VMOVAPS_Z(v, fits, v)
			} else {
				VANDPS(g.Apply(VCMPPS, Imm(lessOrEqual), largest, size), v, v)
			}
		}
		avx.StoreAll(VMOVUPS, pack(block), elements.Mem)
	})
	end()
}
