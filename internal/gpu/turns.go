package gpu

import (
	"context"
	"sync"
)

// turns keeps a communicator's queued calls and its pumped ones apart in time. A pumped call launches from the
// engine's driver, which the application could block by waiting for a queued one, which needs that very driver.
type turns struct {
	mu     sync.Mutex
	queued bool // the kind that is under way
	active int
	idle   chan struct{} // closed when that reaches 0, if anyone waits
}

func (t *turns) take(ctx context.Context, queued bool) error {
	for {
		t.mu.Lock()
		if t.active == 0 || t.queued == queued {
			t.queued, t.active = queued, t.active+1
			t.mu.Unlock()
			return nil
		}
		if t.idle == nil {
			t.idle = make(chan struct{})
		}
		idle := t.idle
		t.mu.Unlock()
		select {
		case <-idle:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (t *turns) end() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.active--; t.active == 0 && t.idle != nil {
		close(t.idle)
		t.idle = nil
	}
}
