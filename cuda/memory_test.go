package cuda

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// bounce runs an operation that needs a bounce buffer on each rank.
func (w *world) bounce(data tutti.Buffer) {
	w.must(w.enqueue(tutti.AllToAll(data, data)).Wait(w.ctx))
}

func TestNothingCallsTheDriverOnceAGPUHasSettled(t *testing.T) {
	for _, l := range []layout{"aa", "ab"} {
		onFakes(t, l, func(w *world) {
			w.bounce(w.alloc(8 << 20))
			w.must(w.Close())
			w.meet("closed")
			gpu.Settle(w.ctx)
			// The device keeps its job caches and latches, and the test its buffer.
			own, pinned, mapped := w.fake.count("own"), w.fake.count("host"), w.fake.count("mapped")
			if own != 2 || pinned != 1 || mapped != 0 {
				w.Errorf("%d allocations, %d pinned blocks and %d mappings are left", own, pinned, mapped)
			}
			calls := w.fake.calls.Load()
			time.Sleep(300 * time.Millisecond) // three intervals between cleanup passes
			if late := w.fake.calls.Load() - calls; late != 0 {
				w.Errorf("the driver was called %d more times", late)
			}
		})
	}
}

// Each cleanup pass calls the driver while there is a communicator, so no calls means no timer.
func TestAnIdleCommunicatorThatSharesNoMemoryCostsNoTimer(t *testing.T) {
	for _, l := range []layout{"a", "ab"} {
		onFakes(t, l, func(w *world) {
			w.sum(w.alloc(64), 1)
			w.until("the cleanup passes stopped", func() bool {
				calls := w.fake.calls.Load()
				time.Sleep(300 * time.Millisecond) // three intervals between passes
				return w.fake.calls.Load() == calls
			})
		})
	}
}

// No cleanup pass is due when the operation begins, and its stream never reports back.
func TestAGPUThatBreaksAfterAnIdleTimeIsNoticed(t *testing.T) {
	onFakes(t, "a", func(w *world) {
		data, l := w.alloc(64), w.newLatch()
		time.Sleep(300 * time.Millisecond) // three intervals between passes
		w.submit(gpu.Command{Kind: gpu.WaitValue, Src: l.at, Value: 1})
		r := w.enqueue(tutti.AllReduce(data, data, tutti.Sum))
		w.fake.fail(errors.New("an uncorrectable ECC error"))
		defer l.Store(1)
		if err := r.Wait(w.ctx); err == nil || !strings.Contains(err.Error(), "an uncorrectable") {
			w.Errorf("got %v", err)
		}
	})
}

func TestSuspendGivesMemoryBackAndResumeTakesItAgain(t *testing.T) {
	onFakes(t, "aa", func(w *world) {
		const size = 8 << 20
		data, device := w.alloc(size), w.device.gpu
		w.bounce(data)
		wantBounce := func(want int) {
			w.Helper()
			if got, _ := device.Usage(); got != want || w.fake.count("own") != 2+want/size {
				w.Fatalf("%d bytes are in bounce buffers, in %d allocations; want %d", got, w.fake.count("own"), want)
			}
		}
		wantBounce(size)
		sizes, err := device.Suspend(w.ctx, w.Err)
		w.must(err)
		wantBounce(0)
		if sizes.Bytes() != size || w.fake.count("mapped") != 0 {
			w.Errorf("%v were given back, and %d mappings are left", sizes, w.fake.count("mapped"))
		}
		w.fake.isFull.Store(true)
		if device.Resume(sizes) == nil {
			w.Error("a full GPU was resumed")
		}
		w.fake.isFull.Store(false)
		w.must(device.Resume(sizes))
		wantBounce(size)
		w.meet("resumed")
		w.bounce(data)
		wantBounce(size)
		w.sum(data, 1)
	})
}
