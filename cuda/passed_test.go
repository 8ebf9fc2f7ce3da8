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

// One context governs many calls that the stream has passed, and a last one that the peer never makes.
func TestAContextThatEndsAfterSomeCallsStillEndsTheLast(t *testing.T) {
	const calls = 300
	onFakes(t, "aA", func(w *world) {
		data := w.alloc(64)
		w.sum(data, 1)
		op := tutti.AllReduce(data, data, tutti.Max)
		if w.Rank() == 1 {
			for range calls {
				w.enqueue(op)
			}
			w.meet("cancelled")
			return
		}
		ctx, cancel := context.WithCancel(w.ctx)
		defer cancel()
		gate, passed := w.newLatch(), w.newLatch()
		w.submit(gpu.Command{Kind: gpu.WaitValue, Src: gate.at, Value: 1})
		for range calls {
			Enqueue(ctx, w.Comm, Stream(w.stream), op)
		}
		w.submit(gpu.Command{Kind: gpu.WriteValue, Dst: passed.at, Value: 1})
		last := Enqueue(ctx, w.Comm, Stream(w.stream), op)
		time.Sleep(60 * time.Millisecond) // after which the context is watched, and no longer polled
		w.whileProgressIsPaused(func() {
			gate.Store(1)
			w.until("the stream has passed", func() bool { return passed.Load() == 1 })
			cancel()
			time.Sleep(10 * time.Millisecond) // for the watch to tell the progress thread
		})
		select {
		case <-last.Done():
			w.want(last.Wait(w.ctx), context.Canceled)
		case <-w.ctx.Done():
			w.Error("the last call has outlived its context")
		}
		w.meet("cancelled")
	})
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
			w.whileProgressIsPaused(func() {
				w.post("paused", "")
				time.Sleep(time.Second)
			})
			w.must(request.Wait(w.ctx))
		}
		w.holds(data, 2)
	})
}

// whileProgressIsPaused calls a function while the end of a host operation stalls the rank's progress thread.
func (w *world) whileProgressIsPaused(meanwhile func()) {
	paused, resumed := make(chan struct{}), make(chan struct{})
	ops := operation.Descriptors([]tutti.Op{tutti.Send([]byte{1}, w.Rank(), 0), tutti.Recv([]byte{0}, w.Rank(), 0)})
	request, err := w.runtime().Submit(w.ctx, ops, communicator.SubmitOptions{OnEnd: func(bool) {
		close(paused)
		<-resumed
	}})
	w.must(err)
	<-paused
	meanwhile()
	close(resumed)
	w.must(request.Wait(w.ctx))
}
