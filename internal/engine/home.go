package engine

import (
	"slices"
	"sync"
	"sync/atomic"
)

// Home is a rank's core when more ranks than cores are spread evenly over them.
type Home struct {
	Core    int
	Sharers []int // the other ranks that have this core
	Among   int   // ranks that were spread
}

// homes has a process keep to one core, though each of its communicators names another. The one that spread the most
// ranks decides, or the oldest of those, since the parts of a split one would each fill the same cores first.
type homes struct {
	mu    sync.Mutex
	named []*Home
	core  atomic.Int64
}

var processHomes homes

func (h *homes) add(home *Home) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.named = append(h.named, home)
	h.choose()
}

func (h *homes) remove(home *Home) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.named = slices.DeleteFunc(h.named, func(other *Home) bool { return other == home })
	h.choose()
}

func (h *homes) choose() {
	if len(h.named) > 0 {
		h.core.Store(int64(slices.MaxFunc(h.named, func(a, b *Home) int { return a.Among - b.Among }).Core))
	}
}
