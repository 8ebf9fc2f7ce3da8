package cuda

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// These tests cover what a program may do once its stream has passed an operation, whose request can end a moment later.

func TestAContextMayEndOnceTheStreamHasPassed(t *testing.T) {
	for _, l := range []layout{"aa", "aaaa", "aA", "ab"} {
		onFakes(t, l, func(w *world) {
			data, passed := w.alloc(64), w.newLatch()
			w.sum(data, 1)
			for i := range uint32(100) {
				ctx, cancel := context.WithCancel(w.ctx)
				if w.Rank() == 0 && i%10 == 0 {
					w.compute(25 * time.Millisecond) // after which the progress threads sleep between their polls
				}
				request := Enqueue(ctx, w.Comm, Stream(w.stream), tutti.AllReduce(data, data, tutti.Max))
				w.submit(gpu.Command{Kind: gpu.WriteValue, Dst: passed.at, Value: i + 1})
				for passed.Load() != i+1 && w.Err() == nil && w.ctx.Err() == nil {
					time.Sleep(10 * time.Microsecond)
				}
				cancel()
				w.must(request.Wait(w.ctx))
			}
		})
	}
}

func TestTheLauncherMayCloseWhileAPeerIsPaused(t *testing.T) {
	onFakes(t, "aa", func(w *world) {
		data := w.alloc(64)
		w.sum(data, 1)
		w.upload(data, bytes.Repeat([]byte{1}, 64))
		if w.Rank() == 0 {
			gate := w.newLatch()
			w.submit(gpu.Command{Kind: gpu.WaitValue, Src: gate.at, Value: 1})
			request := w.enqueue(tutti.AllReduce(data, data, tutti.Sum))
			w.post("queued", "")
			w.collect("paused")
			gate.Store(1)
			w.drain()
			w.must(w.Close(), request.Wait(w.ctx))
		} else {
			request := w.enqueue(tutti.AllReduce(data, data, tutti.Sum))
			w.collect("queued")
			time.Sleep(200 * time.Millisecond) // for this rank to announce its arrival
			w.pauseProgress(time.Second)
			w.must(request.Wait(w.ctx))
		}
		w.holds(data, 2)
	})
}

// pauseProgress stalls the rank's progress thread, by a host operation whose end takes that long. It posts "paused" meanwhile.
func (w *world) pauseProgress(d time.Duration) {
	own, got := []byte{1}, []byte{0}
	ops := operation.Descriptors([]tutti.Op{tutti.Send(own, w.Rank(), 0), tutti.Recv(got, w.Rank(), 0)})
	request, err := w.runtime().Submit(w.ctx, ops, communicator.SubmitOptions{OnEnd: func(bool) {
		w.post("paused", "")
		time.Sleep(d)
	}})
	w.must(err, request.Wait(w.ctx))
}
