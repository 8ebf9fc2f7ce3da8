package tutti

import (
	"cmp"
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// span is the bytes of a buffer that one operation of a call uses.
type span struct {
	start, end uintptr
	use        int
}

// The flags of a use.
const (
	written = 1 << iota
	byMessage
	uses
)

var spanLists = sync.Pool{New: func() any { return new([]span) }}

// apart reports whether valid operations can progress together. Collectives run
// one after another, but a message runs alongside everything.
func (c *Comm) apart(ops []Op) bool {
	if a, b := &ops[0], &ops[1]; len(ops) == 2 && a.kind.Tagged() && b.kind.Tagged() { // the usual pair, where sorting would show
		return !overlap(&a.dst, &b.dst) && !overlap(&a.dst, &b.src) && !overlap(&a.src, &b.dst)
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
		if op.kind.Tagged() {
			use = byMessage
		}
		add := func(b *memory.View, r role, use int) {
			if c.uses(op, r) && b.Length > 0 {
				spans = append(spans, span{uintptr(b.Data), uintptr(b.Data) + uintptr(b.Size()), use})
			}
		}
		add(&op.src, roles[op.kind].src, use)
		add(&op.dst, roles[op.kind].dst, use|written)
	}
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	var reached [uses]uintptr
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

func overlap(a, b *memory.View) bool {
	return max(uintptr(a.Data), uintptr(b.Data)) < min(uintptr(a.Data)+uintptr(a.Size()), uintptr(b.Data)+uintptr(b.Size()))
}
