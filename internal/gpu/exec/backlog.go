package exec

import (
	"cmp"
	"context"
	"sync/atomic"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// Ranks that share a process and a GPU also share its slots and its context. A rank that is far ahead must leave
// both to the others, for whose calls its own are waiting. A rank that has nothing queued always finds room.

// backlog counts what a rank has queued on callers' streams, and has not ended.
type backlog struct {
	workers atomic.Int32 // the batches on the general path, each of which has a slot
	entries atomic.Int32 // the room that its batches take in their streams' queues, if it shares its context
}

const (
	// maxEntries keeps a stream's queue, which takes about a thousand, from filling up.
	// A thread that finds it full waits in the driver, where it can block the other threads of its context.
	maxEntries = 768
	// A kernel on the fast path lies between two entries for the sequence. So does a worker, which has a wait before each launch and one at its end.
	lockstepEntries, workerEntries, launchEntries = 3, 3, 2
)

// hasRoom reports whether the rank may add a call with that many operations to a queue.
func (x *Executor) hasRoom(queue gpu.Queue, operations int) bool {
	return x.backlog.entries.Load() == 0 || x.device.Queues.Length(queue)+operations*lockstepEntries <= maxEntries
}

// awaitRoom waits until it may. It returns an error if ctx or the communicator has ended.
func (x *Executor) awaitRoom(ctx context.Context, queue gpu.Queue, operations int) error {
	hasRoom := func() bool { return x.hasRoom(queue, operations) }
	if hasRoom() {
		return x.checkUsable()
	}
	return x.device.WaitUnless(func() error { return cmp.Or(ctx.Err(), x.checkUsable()) }, hasRoom)
}

func (x *Executor) acquireSlot(ctx context.Context) (gpu.Slot, error) {
	idle := func() bool { return x.backlog.workers.Load() == 0 }
	return x.device.AcquireSlot(idle, func() error { return cmp.Or(ctx.Err(), x.checkUsable()) })
}

// joinBacklog counts a batch that is about to be added to a queue.
func (b *batch) joinBacklog(queue gpu.Queue) {
	b.queue = queue
	for i := range b.ops {
		b.ops[i].queue = queue
	}
	b.changeBacklog(1)
}

func (b *batch) leaveBacklog() { b.changeBacklog(-1) }

func (b *batch) changeBacklog(sign int) {
	x := b.executor
	if b.worker != nil {
		x.backlog.workers.Add(int32(sign))
		x.addEntries(b.queue, sign*(workerEntries+launchEntries*b.worker.Launches()))
		return
	}
	for i := range b.ops {
		x.addEntries(b.ops[i].queue, sign*lockstepEntries)
	}
}

func (x *Executor) addEntries(queue gpu.Queue, entries int) {
	if x.paths.sharesContext {
		x.backlog.entries.Add(int32(entries))
		x.device.Queues.Add(queue, entries)
	}
}
