// Package avx lets a generator that uses avo write one kernel for both AVX2 and AVX-512.
package avx

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// Vector is a register of either width.
type Vector = reg.VecVirtual

// Width is the number of bytes in a vector.
type Width int

// The widths are named for their instruction sets.
const (
	AVX2   Width = 32
	AVX512 Width = 64
)

func (w Width) String() string {
	if w == AVX512 {
		return "AVX512"
	}
	return "AVX2"
}

// New returns a fresh register.
func (w Width) New() Vector {
	if w == AVX512 {
		return ZMM()
	}
	return YMM()
}

// Half returns a fresh register of half the width.
func (w Width) Half() Vector {
	if w == AVX512 {
		return YMM()
	}
	return XMM()
}

// Apply emits an instruction into a fresh register, and returns that.
func (w Width) Apply(instruction func(...Op), sources ...Op) Vector {
	v := w.New()
	instruction(append(sources, v)...)
	return v
}

// Fill returns a register whose every 64 bits hold pattern.
func (w Width) Fill(pattern uint64) Vector { return w.Apply(VPBROADCASTQ, Data(pattern)) }

// Fill32 returns a register whose every 32 bits hold pattern.
func (w Width) Fill32(pattern uint32) Vector { return w.Fill(uint64(pattern)<<32 | uint64(pattern)) }

var data = map[string]Mem{}

// Data returns read-only memory that holds the words.
func Data(words ...uint64) Mem {
	name := "data"
	for _, word := range words {
		name += fmt.Sprintf("_%x", word)
	}
	if _, ok := data[name]; !ok {
		data[name] = GLOBL(name, RODATA|NOPTR)
		for i, word := range words {
			DATA(8*i, U64(word))
		}
	}
	return data[name]
}

// JumpIfNaN jumps if any lane of an even number of vectors is a NaN. The comparison is VCMPPS or VCMPPD.
func (w Width) JumpIfNaN(compare func(...Op), vectors []Vector, to LabelRef) {
	var masks []Op
	for i := 0; i < len(vectors); i += 2 {
		masks = append(masks, w.Unordered(compare, vectors[i], vectors[i+1]))
	}
	first, last := masks[0], masks[len(masks)-1]
	if w == AVX512 {
		for i := 1; i < len(masks)-1; i++ {
			KORW(masks[i], first, first)
		}
		KORTESTW(first, last)
	} else {
		for _, mask := range masks[1:] {
			VORPS(mask, first, first)
		}
		VTESTPS(first, first)
	}
	JNZ(to)
}

// Unordered returns a mask of the lanes in which a or b is a NaN. With AVX-512 it is in a mask register.
func (w Width) Unordered(compare func(...Op), a, b Vector) Op {
	var mask Op = YMM()
	if w == AVX512 {
		mask = K()
	}
	compare(Imm(3), a, b, mask)
	return mask
}

// Loop is a label at the start of a cache line, so that a short loop's speed does not depend on where the linker puts it.
func Loop(label string) {
	Instruction(&ir.Instruction{Opcode: "PCALIGN", Operands: []Op{U32(64)}})
	Label(label)
}

// ReplaceNaNs puts the lanes of nan in place of every NaN. With AVX-512 the lanes must be float32.
func (w Width) ReplaceNaNs(compare func(...Op), nan Vector, vectors []Vector) {
	for _, v := range vectors {
		mask := w.Unordered(compare, v, v)
		if w == AVX512 {
			VMOVAPS(nan, mask, v)
		} else {
			VBLENDVPS(mask, nan, v, v)
		}
	}
}

// StoreNonTemporal is VMOVNTPS in the form of the other instructions.
func StoreNonTemporal(ops ...Op) { VMOVNTPS(ops[0], ops[1]) }

// StoreAll stores vectors one after another.
func StoreAll(store func(...Op), vectors []Vector, to Mem) {
	for i, v := range vectors {
		store(v, to.Offset(i*int(v.Size())))
	}
}
