package operation

import (
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// Neither a template nor AsMessage may let through what Check refuses, or make something else of it.
func TestTheShortCutsAgreeWithCheck(t *testing.T) {
	random, room := rand.New(rand.NewPCG(1, 0)), new([256]byte)
	address := func() unsafe.Pointer {
		if random.IntN(8) == 0 {
			return nil
		}
		return unsafe.Pointer(&room[4*random.IntN(10)])
	}
	view := func() memory.View {
		return memory.View{Data: address(), Length: 2 * random.IntN(3), Type: []elem.Type{elem.Float32, elem.Float32, elem.None}[random.IntN(3)]}
	}
	changes := []func(*Op){
		func(op *Op) { op.Kind = Kind(random.IntN(int(Limit))) },
		func(op *Op) { op.Dst = view() },
		func(op *Op) { op.Src = view() },
		func(op *Op) { op.Rank = random.IntN(3) },
		func(op *Op) { op.Tag = random.IntN(3) - 1 },
		func(op *Op) { op.Reduction = Reduction(random.IntN(int(reduce.Limit))) },
		func(op *Op) { op.Dst.Data, op.Src.Data = address(), address() },
		func(op *Op) { op.Dst.Data = address() },
		func(op *Op) { op.Quantization.Bits = 8 },
		func(op *Op) { op.AnySource = true },
	}
	matches := 0
	for range 200_000 {
		var op Op
		var first, second Checked
		for _, change := range changes[:6] {
			change(&op)
		}
		var direct, checked Message
		isMessage, err := op.AsMessage(2, &direct), op.Check(0, 2, &first)
		if isMessage != (err == nil && op.Kind.PointToPoint()) {
			t.Fatalf("%+v: AsMessage gives %v, and Check %v", op, isMessage, err)
		}
		if err != nil {
			continue
		}
		if isMessage {
			first.AsMessage(&checked)
		}
		if direct.Record != checked.Record || direct.Peer != checked.Peer || len(direct.Data) != len(checked.Data) ||
			unsafe.SliceData(direct.Data) != unsafe.SliceData(checked.Data) {
			t.Fatalf("%+v is the message %+v, and after Check %+v", op, direct, checked)
		}
		template, exists := TemplateOf(&op, &first)
		if exists && !template.Matches(&op) {
			t.Fatalf("%+v does not match its own template", op)
		}
		changes[random.IntN(len(changes))](&op)
		if !exists || !template.Matches(&op) {
			continue
		}
		matches++
		if err := op.Check(0, 2, &second); err != nil || !second.Equal(&first.Shape) || second.Bytes != first.Bytes {
			t.Fatalf("%+v matches the template of %+v, and gives %+v and %v", op, first, second, err)
		}
	}
	if matches < 1000 {
		t.Errorf("only %d operations matched", matches)
	}
}
