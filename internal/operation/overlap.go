package operation

import (
	"cmp"
	"slices"
	"sync"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// span is the bytes of a buffer that one operation of a call uses.
type span struct {
	start, end uintptr
	use        int
}

// The flags of a use, and the number of their combinations.
const (
	written = 1 << iota
	byMessage
	uses
)

// spanLists lets Disjoint sort many spans without allocating.
var spanLists = sync.Pool{New: func() any { return new([]span) }}

// Disjoint reports whether two or more valid operations of one rank can progress together. Collectives run
// one after another, but a message runs alongside everything.
func Disjoint(ops []Op, rank int) bool {
	a, b := &ops[0], &ops[1]
	if len(ops) == 2 && a.Kind.PointToPoint() && b.Kind.PointToPoint() { // the usual pair, for which sorting would be slow
		return !Overlap(&a.Dst, &b.Dst) && !Overlap(&a.Dst, &b.Src) && !Overlap(&a.Src, &b.Dst)
	}
	var few [8]span
	spans := few[:0]
	if 2*len(ops) > len(few) {
		room := spanLists.Get().(*[]span)
		defer spanLists.Put(room)
		*room = slices.Grow((*room)[:0], 2*len(ops))
		spans = *room
	}
	for i := range ops {
		op, use := &ops[i], 0
		if op.Kind.PointToPoint() {
			use = byMessage
		}
		add := func(b *memory.View, r Role, use int) {
			if r != Unused && b.Length > 0 {
				spans = append(spans, span{uintptr(b.Data), uintptr(b.Data) + uintptr(b.Size()), use})
			}
		}
		dst, src := op.Roles(rank)
		if op.Quantization.Feedback {
			use |= written
		}
		add(&op.Src, src, use)
		add(&op.Dst, dst, use|written)
	}
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	var reached [uses]uintptr // for each use, the highest end of the spans so far
	for _, s := range spans {
		for use, end := range reached {
			if use|s.use == written|byMessage && end > s.start {
				return false
			}
		}
		reached[s.use] = max(reached[s.use], s.end)
	}
	return true
}

// Overlap reports whether two buffers have a byte in common.
func Overlap(a, b *memory.View) bool { return overlap(a.Data, a.Size(), b.Data, b.Size()) }

func overlap(a unsafe.Pointer, aSize int, b unsafe.Pointer, bSize int) bool {
	return max(uintptr(a), uintptr(b)) < min(uintptr(a)+uintptr(aSize), uintptr(b)+uintptr(bSize))
}
