package exec

import (
	"cmp"
	"context"
	"sync/atomic"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// Ranks that share a process and a GPU also share its slots and its context. A rank that is far ahead must leave
// both to the others, for whose calls its own are waiting.

// backlog counts what a rank has queued on callers' streams, and has not ended.
type backlog struct {
	workers atomic.Int32 // the batches on the general path, each of which has a slot
	entries atomic.Int32 // the room that batches with collectives take in their streams' queues
}

const (
	// maxEntries keeps a stream's queue, which takes about a thousand, from filling up.
	// A thread that finds it full waits in the driver, where it can block the other threads of its context.
	maxEntries = 768
	// A kernel on the fast path lies between two entries for the sequence. So does a worker, which has a wait before each launch and one at its end.
	lockstepEntries, workerEntries, launchEntries = 3, 3, 2
)

// hasRoom reports whether the rank may queue another collective.
func (x *Executor) hasRoom() bool {
	return !x.paths.sharesContext || x.backlog.entries.Load() < maxEntries
}

// awaitRoom waits until a batch may be queued. It returns an error if ctx or the communicator has ended.
func (b *batch) awaitRoom(ctx context.Context) error {
	x := b.executor
	if x.hasRoom() || !b.hasCollective() {
		return x.checkUsable()
	}
	return x.device.WaitUnless(func() error { return cmp.Or(ctx.Err(), x.checkUsable()) }, x.hasRoom)
}

func (x *Executor) acquireSlot(ctx context.Context) (gpu.Slot, error) {
	idle := func() bool { return x.backlog.workers.Load() == 0 }
	return x.device.AcquireSlot(idle, func() error { return cmp.Or(ctx.Err(), x.checkUsable()) })
}

// joinBacklog counts a batch that is about to be queued.
func (b *batch) joinBacklog() { b.changeBacklog(1) }

func (b *batch) leaveBacklog() { b.changeBacklog(-1) }

func (b *batch) changeBacklog(sign int32) {
	entries := lockstepEntries * len(b.ops)
	if b.worker != nil {
		b.executor.backlog.workers.Add(sign)
		entries = workerEntries + launchEntries*b.worker.Launches()
	}
	if b.hasCollective() {
		b.executor.backlog.entries.Add(sign * int32(entries))
	}
}
