package cuda

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

func TestAReceiveDoesNotWaitForACollectiveOfItsCall(t *testing.T) {
	for _, l := range []layout{"aa", "aA", "ab"} {
		onFakes(t, l, func(w *world) {
			message, sum := w.alloc(1<<20), w.alloc(64)
			if w.Rank() == 0 {
				w.must(w.Do(w.ctx, tutti.Recv(message, 1, 0), tutti.AllReduce(sum, sum, tutti.Sum)))
			} else {
				w.upload(message, bytes.Repeat([]byte{9}, 1<<20))
				w.must(w.Do(w.ctx, tutti.Send(message, 0, 0)))
				w.must(w.Do(w.ctx, tutti.AllReduce(sum, sum, tutti.Sum)))
			}
			w.holds(message, 9)
		})
	}
}

func TestAnyNumberOfCallsMayBeStarted(t *testing.T) {
	scenario := func(w *world) {
		const calls = 1100
		in, out := w.alloc(calls), w.upload(w.alloc(1), []byte{5})
		var requests []*tutti.Request
		for tag := range calls {
			requests = append(requests, w.Start(w.ctx, tutti.Recv(in.Slice(tag, tag+1), 1-w.Rank(), tag)))
		}
		for tag := range calls {
			requests = append(requests, w.Start(w.ctx, tutti.Send(out, 1-w.Rank(), tag)))
		}
		for _, r := range requests {
			w.must(r.Wait(w.ctx))
		}
		w.holds(in, 5)
	}
	for _, l := range []layout{"aa", "aA", "ab"} {
		onFakes(t, l, scenario)
	}
}

func TestAFullQueueHoldsUpOnlyEnqueueAndOnlyUntilItsDeadline(t *testing.T) {
	onFakes(t, "a", func(w *world) {
		data, l, full := w.alloc(64), w.newLatch(), w.Comm
		w.adopt(w.Split(w.ctx, 0, 0))
		w.submit(gpu.Command{Kind: gpu.WaitValue, Src: l.at, Value: 1})
		var last *tutti.Request
		for range 934 {
			last = Enqueue(w.ctx, full, Stream(w.stream), tutti.AllReduce(data, data, tutti.Max))
		}
		w.sum(data, 1)
		w.enqueue(tutti.AllReduce(data, data, tutti.Max)) // a rank that has nothing queued always finds room
		ctx, cancel := context.WithTimeout(w.ctx, 20*time.Millisecond)
		defer cancel()
		w.want(Enqueue(ctx, w.Comm, Stream(w.stream), tutti.AllReduce(data, data, tutti.Max)).Wait(w.ctx), context.DeadlineExceeded)
		l.Store(1)
		w.must(last.Wait(w.ctx))
	})
}

func TestInitFailsIfItsContextEndsWhileRanksMapEachOther(t *testing.T) {
	onFakes(t, "aa", func(w *world) {
		ctx, cancel := context.WithCancel(w.ctx)
		defer cancel()
		w.must(w.Do(w.ctx, tutti.Barrier()), w.Close())
		if w.Rank() == 0 {
			id, err := tutti.NewID(w.options...)
			w.postID("again", id, err)
		}
		fake, device := w.fake.machine.open(0) // whose access to the other's memory has not been tested
		w.options = append(w.options, WithDevice(&Device{Report{Backend: CUDA}, device}))
		fake.beforeMap = func() {
			w.meet("mapping")
			cancel()
		}
		_, err := tutti.Init(ctx, w.collectID("again"), 2, w.Rank(), w.options...)
		w.want(err, context.Canceled)
	})
}

// A call of the C library's may have several streams, and a factor that is read when they get there.
func TestACallFollowsAllOfItsStreams(t *testing.T) {
	for _, l := range []layout{"aa", "aA", "ab"} {
		onFakes(t, l, func(w *world) {
			data, factor, copied, l := w.upload(w.alloc(3), []byte{1, 1, 1}), w.alloc(1), w.alloc(3), w.newLatch()
			other, err := w.driver.NewStream()
			w.must(err, w.driver.Submit(other, []gpu.Command{{Kind: gpu.WaitValue, Src: l.at, Value: 1}}))
			queueing := &gpu.Queueing{Stream: w.stream, Others: []gpu.Stream{other}, Factors: []gpu.Pointer{address(factor)}}
			ops := []tutti.Op{tutti.AllReduce(data, data, tutti.ScaledSum(1))}
			r := submit(w.ctx, w.Comm, ops, communicator.SubmitOptions{Queueing: queueing})
			w.stream = other
			w.submit(gpu.Command{Kind: gpu.Memcpy, Dst: address(copied), Src: address(data), Size: 3})
			w.upload(factor, []byte{byte(3 + w.Rank())})
			l.Store(1)
			w.drain()
			w.holds(copied, 7)
			w.must(r.Wait(w.ctx))
		})
	}
}

func TestAFenceWaitsForWhatCameBeforeIt(t *testing.T) {
	onFakes(t, "a", func(w *world) {
		before, done, after := w.newLatch(), w.newLatch(), w.newLatch()
		w.submit(gpu.Command{Kind: gpu.WaitValue, Src: before.at, Value: 1}, gpu.Command{Kind: gpu.WriteValue, Dst: done.at, Value: 1})
		abandoned, err := w.device.gpu.NewFence(w.stream)
		w.must(err)
		fence, err := w.device.gpu.NewFence(w.stream)
		w.must(err)
		w.submit(gpu.Command{Kind: gpu.WaitValue, Src: after.at, Value: 1})
		defer after.Store(1)
		w.want(abandoned.Wait(func() error { return context.Canceled }), context.Canceled)
		w.must(fence.Wait(func() error {
			before.Store(1)
			return nil
		}))
		if done.Load() != 1 {
			w.Error("the wait ended before the stream had done its work")
		}
	})
}

func TestACommunicatorThatIsMadeWhileAStreamWaitsStillFallsBackToStaging(t *testing.T) {
	onFakes(t, "aa", func(w *world) {
		data, l, parent := w.alloc(64), w.newLatch(), w.Comm
		w.adopt(parent.Split(w.ctx, 0, 0))
		w.submit(gpu.Command{Kind: gpu.WaitValue, Src: l.at, Value: 1})
		r := w.enqueue(tutti.Barrier())
		w.adopt(parent.Split(w.ctx, 0, 0))
		l.Store(1)
		w.must(r.Wait(w.ctx))
		w.sum(data, 1)
	}, func(w *world) { w.fake.refusesRegister.Store(true) })
}

func TestAnEnqueueOfNothingSucceeds(t *testing.T) {
	for _, l := range []layout{"a", "aa", "aA", "ab"} {
		onFakes(t, l, func(w *world) {
			w.must(w.enqueue().Wait(w.ctx))
			w.drain()
		})
	}
}
