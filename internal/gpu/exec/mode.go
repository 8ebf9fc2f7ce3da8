package exec

import (
	"context"
	"sync"
)

// submitMode says who submits a batch's commands.
type submitMode uint8

const (
	// hostDriven batches run on the device's shared stream. The progress thread submits each command when it can run.
	hostDriven submitMode = iota
	// streamOrdered batches run on a caller's stream. The caller submits all commands at once.
	streamOrdered
	// replayed batches have been captured in a graph, which submits their commands each time that it is launched.
	replayed
)

// modeLock admits any number of batches at a time, as long as all have the same mode.
//
// Mixing modes could deadlock. The application locks the driver and waits for a stream-ordered batch, which needs
// the progress thread, which is blocked in the driver with a launch for a host-driven batch.
type modeLock struct {
	mu      sync.Mutex
	mode    submitMode // of the batches that hold the lock
	holders int
	idle    chan struct{} // closed when holders reaches 0; nil unless someone waits
}

func (l *modeLock) acquire(ctx context.Context, mode submitMode) error {
	for {
		l.mu.Lock()
		if l.admit(mode) {
			l.mu.Unlock()
			return nil
		}
		if l.idle == nil {
			l.idle = make(chan struct{})
		}
		idle := l.idle
		l.mu.Unlock()
		select {
		case <-idle:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (l *modeLock) tryAcquire(mode submitMode) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.admit(mode)
}

func (l *modeLock) admit(mode submitMode) bool {
	if l.holders > 0 && l.mode != mode {
		return false
	}
	l.mode = mode
	l.holders++
	return true
}

func (l *modeLock) release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.holders--
	if l.holders == 0 && l.idle != nil {
		close(l.idle)
		l.idle = nil
	}
}
