package cuda

import (
	"bytes"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// These tests cover how much a rank may queue while another rank of its process uses the same GPU.

// farAhead has rank 0 queue more calls than a stream or a GPU takes, before the other rank of its process queues any.
func farAhead(w *world) {
	data := w.alloc(8)
	child, err := w.Split(w.ctx, 0, w.Rank())
	w.must(err)
	collective, message := tutti.AllReduce(data, data, tutti.Max), tutti.Send(data, 1, 0)
	if w.Rank() == 1 {
		message = tutti.Recv(data, 0, 0)
	}
	for _, calls := range []struct {
		name  string
		op    tutti.Op
		comms []*tutti.Comm
	}{
		{"collectives", collective, []*tutti.Comm{w.Comm}},
		{"messages", message, []*tutti.Comm{w.Comm}},
		{"two communicators", collective, []*tutti.Comm{w.Comm, child}},
	} {
		w.upload(data, bytes.Repeat([]byte{byte(1 - w.Rank())}, 8))
		w.meet(calls.name)
		time.Sleep(time.Duration(w.Rank()) * 300 * time.Millisecond)
		w.checkThatNoStreamIsFull(calls.name)
		var last *tutti.Request
		for i := range 1100 {
			last = Enqueue(w.ctx, calls.comms[i%len(calls.comms)], Stream(w.stream), calls.op)
		}
		w.must(last.Wait(w.ctx))
		w.drain()
		w.holds(data, 1)
		w.meet(calls.name + " done")
	}
	w.must(child.Close())
}

func TestARankFarAheadLeavesRoomForItsPeer(t *testing.T) { onFakes(t, "aa in one process", farAhead) }

func TestARankFarAheadLeavesRoomForItsPeerOnAGPU(t *testing.T) {
	skipUnderSanitizer(t, "waits for each launch")
	onAGPU(t, "aa in one process", farAhead)
}

// checkThatNoStreamIsFull has rank 1, which has queued nothing, count the commands of rank 0.
func (w *world) checkThatNoStreamIsFull(name string) {
	if w.Rank() == 1 && w.fake != nil && w.fake.busy.Load() > 1200 {
		w.Errorf("%s: rank 0 has queued %d commands, which would fill a real stream", name, w.fake.busy.Load())
	}
}

func TestALargeCallWaitsForRoomForAllOfIt(t *testing.T) {
	onFakes(t, "aa in one process", func(w *world) {
		data := w.alloc(8)
		w.sum(data, 1)
		ops := slices.Repeat([]tutti.Op{tutti.AllReduce(data, data, tutti.Max)}, 250)
		w.meet("ready")
		time.Sleep(time.Duration(w.Rank()) * 300 * time.Millisecond)
		w.checkThatNoStreamIsFull("two large calls")
		w.enqueue(ops...)
		w.must(w.enqueue(ops...).Wait(w.ctx))
	})
}

// Rank 1 has a Recv queued throughout, so it could not go on if rank 0's calls counted against its stream.
func TestEachThreadsOwnStreamHasItsOwnRoom(t *testing.T) {
	onFakes(t, "aa in one process", func(w *world) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		threadStreams.Store(syscall.Gettid(), w.stream)
		data, note := w.alloc(8), w.alloc(8)
		w.sum(data, 1)
		var last, message *tutti.Request
		if w.Rank() == 1 {
			side, err := w.driver.NewStream()
			w.must(err)
			message = Enqueue(w.ctx, w.Comm, Stream(side), tutti.Recv(note, 0, 0))
			time.Sleep(200 * time.Millisecond)
		}
		for range 300 {
			last = Enqueue(w.ctx, w.Comm, Stream(gpu.PerThreadStream), tutti.AllReduce(data, data, tutti.Max))
		}
		if w.Rank() == 0 {
			message = Enqueue(w.ctx, w.Comm, Stream(gpu.PerThreadStream), tutti.Send(note, 1, 0))
		}
		w.must(last.Wait(w.ctx), message.Wait(w.ctx))
	})
}
