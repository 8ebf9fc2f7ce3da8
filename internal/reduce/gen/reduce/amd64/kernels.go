package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/tutti-ccl/tutti/internal/reduce/gen/avx"
	"github.com/tutti-ccl/tutti/internal/reduce/gen/table"
)

// The bits of vectorJob.nonTemporal.
const (
	outNonTemporal = 1 << iota
	secondNonTemporal
)

// A loop is the part that all reduction kernels share. It walks the bytes [at, end) a block at a time.
type loop struct {
	at, end, out, second, nonTemporal reg.Register
}

func (l loop) in(base reg.Register) Mem { return Mem{Base: base, Index: l.at, Scale: 1} }

// kernel emits a reduce.vectorKernel. It keeps a block in registers while it walks the inputs, so each byte is loaded once
// and stored once.
func kernel(name string, t elementType, op string) {
	TEXT(name, NOSPLIT, "func"+table.Signature)
	job := Mem{Base: Load(Param("job"), GP64())}
	field := func(offset int) reg.Register {
		r := GP64()
		MOVQ(job.Offset(offset), r)
		return r
	}
	l := loop{
		at: Load(Param("from"), GP64()), end: Load(Param("to"), GP64()),
		out: field(table.JobOut), second: field(table.JobSecondOut), nonTemporal: field(table.JobNonTemporal),
	}
	inputs, count := field(table.JobInputs), field(table.JobCount)
	var weights reg.Register
	var divisor vector
	if op == table.Weighted {
		weights = field(table.JobWeights)
		divisor = t.broadcast(job.Offset(table.JobDivisor))
	}
	codec, combine := t.codec(t.width), t.combiner(op)
	input := GP64()
	loadInput := func() []vector {
		base := GP64()
		MOVQ(Mem{Base: inputs, Index: input, Scale: 8}, base)
		block := codec.load(l.in(base))
		if op == table.Weighted {
			weight := t.broadcast(Mem{Base: weights, Index: input, Scale: 8})
			for _, v := range block {
				t.float.mul(weight, v, v)
			}
		}
		return block
	}

	avx.Loop("block")
	XORQ(input, input)
	acc := loadInput()
	JMP(LabelRef("next"))

	Label("input")
	for i, v := range loadInput() {
		combine(v, acc[i])
	}

	Label("next")
	INCQ(input)
	CMPQ(input, count)
	JL(LabelRef("input"))
	if op == table.Weighted {
		t.float.divideOrLeave(acc, divisor, LabelRef("done"))
	}
	l.finish(t, codec, acc, t.float != nil && op != table.Weighted)
	Store(l.at, ReturnIndex(0))
	RET()
}

// pairKernel emits a reduce.pairKernel.
func pairKernel(t elementType) {
	TEXT("sumPair"+t.name+t.width.String(), NOSPLIT, "func(out, second, a, b *byte, from, to, nonTemporal int)")
	argument := func(name string) reg.Register { return Load(Param(name), GP64()) }
	l := loop{
		at: argument("from"), end: argument("to"),
		out: argument("out"), second: argument("second"), nonTemporal: argument("nonTemporal"),
	}
	a, b := argument("a"), argument("b")
	codec := t.codec(t.width)

	avx.Loop("block")
	acc := codec.load(l.in(a))
	for i, v := range codec.load(l.in(b)) {
		t.float.add(v, acc[i], acc[i])
	}
	l.finish(t, codec, acc, true)
	RET()
}

// finish stores a block, and goes back to the label "block" until none is left. The label "done" leaves early. The usual
// block, which has no NaN and goes to one output through the cache, takes no jump but that one.
func (l loop) finish(t elementType, codec codec, acc []vector, mayBeNaN bool) {
	if mayBeNaN {
		// Looking for a NaN in the whole block costs less than blending would.
		t.width.JumpIfNaN(t.float.compare, acc, LabelRef("nan"))
		Label("canonical")
	}
	results := codec.pack(acc)
	advance := func() {
		ADDQ(U32(len(results)*int(t.width)), l.at)
		CMPQ(l.at, l.end)
		JL(LabelRef("block"))
		JMP(LabelRef("done"))
	}
	TESTQ(l.second, l.second)
	JNZ(LabelRef("second"))

	Label("out")
	TESTQ(U32(outNonTemporal), l.nonTemporal)
	JNZ(LabelRef("outnontemporal"))
	avx.StoreAll(VMOVUPS, results, l.in(l.out))
	advance()

	Label("outnontemporal")
	avx.StoreAll(avx.StoreNonTemporal, results, l.in(l.out))
	advance()

	Label("second")
	TESTQ(U32(secondNonTemporal), l.nonTemporal)
	JNZ(LabelRef("secondnontemporal"))
	avx.StoreAll(VMOVUPS, results, l.in(l.second))
	JMP(LabelRef("out"))

	Label("secondnontemporal")
	avx.StoreAll(avx.StoreNonTemporal, results, l.in(l.second))
	JMP(LabelRef("out"))

	if mayBeNaN {
		Label("nan")
		t.width.ReplaceNaNs(t.float.compare, t.width.Fill(t.float.nan), acc)
		JMP(LabelRef("canonical"))
	}

	Label("done")
	TESTQ(l.nonTemporal, l.nonTemporal)
	JZ(LabelRef("return"))
	SFENCE()

	Label("return")
	VZEROUPPER()
}

// copyKernel emits a reduce.copyKernel.
func copyKernel(w avx.Width) {
	TEXT("copy"+w.String(), NOSPLIT, "func(dst, src *byte, size int, nonTemporal bool)")
	dst, src := Load(Param("dst"), GP64()), Load(Param("src"), GP64())
	size, nonTemporal := Load(Param("size"), GP64()), Load(Param("nonTemporal"), GP8())
	l := loop{at: GP64()}
	copyAll := func(label string, store instruction) {
		avx.Loop(label)
		avx.StoreAll(store, plain(w).load(l.in(src)), l.in(dst))
		ADDQ(U32(blockBytes), l.at)
		CMPQ(l.at, size)
		JL(LabelRef(label))
		VZEROUPPER()
	}
	XORQ(l.at, l.at)
	TESTB(nonTemporal, nonTemporal)
	JNZ(LabelRef("nontemporal"))
	copyAll("cached", VMOVUPS)
	RET()
	copyAll("nontemporal", avx.StoreNonTemporal)
	SFENCE()
	RET()
}
