package cuda

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// throughWindow runs an operation for which each rank needs its window, or between hosts its ring.
func (w *world) throughWindow(data tutti.Buffer) {
	w.must(w.enqueue(tutti.AllToAll(data, data)).Wait(w.ctx))
}

func TestNothingCallsTheDriverOnceAGPUHasSettled(t *testing.T) {
	for _, l := range []layout{"aa", "aA", "ab"} {
		onFakes(t, l, func(w *world) {
			w.throughWindow(w.alloc(8 << 20))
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
func TestAnIdleCommunicatorThatMapsNoBuffersCostsNoTimer(t *testing.T) {
	for _, l := range []layout{"a", "aA", "ab"} {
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

const windowSize = 64 << 20

func TestSuspendGivesMemoryBackAndResumeTakesItAgain(t *testing.T) {
	for _, l := range []layout{"aa", "aA"} {
		onFakes(t, l, func(w *world) {
			data, executor := w.alloc(8<<20), (*communicator.Communicator)(w.Comm).GPU()
			others := w.fake.bytes("own")
			for round := range 2 {
				w.throughWindow(data)
				w.throughWindow(data)
				if releasable, _ := executor.Usage(); releasable != windowSize || w.fake.bytes("own") != others+windowSize {
					w.Fatalf("%d bytes can be released, and %d are allocated", releasable, w.fake.bytes("own")-others)
				}
				w.must(executor.Suspend(w.ctx, w.Err))
				w.until("the windows were gone", func() bool { return w.fake.bytes("own") == others && w.fake.count("mapped") == 0 })
				w.meet(fmt.Sprint("suspended ", round))
				w.fake.isFull.Store(true)
				if executor.Resume(true) == nil {
					w.Error("a full GPU was resumed")
				}
				w.fake.isFull.Store(false)
				w.must(executor.Resume(true))
				w.sum(data, 1)
			}
		})
	}
}

// The other rank's kernels have the address of the window, which must therefore stay.
func TestOneRankMaySuspendAlone(t *testing.T) {
	onFakes(t, "aA", func(w *world) {
		data, executor := w.alloc(64), (*communicator.Communicator)(w.Comm).GPU()
		w.sum(data, 1)
		if w.Rank() == 0 {
			w.collect("queued")
			w.must(executor.Suspend(w.ctx, w.Err), executor.Resume(true))
		}
		r := w.enqueue(tutti.AllReduce(data, data, tutti.Sum))
		w.post("queued", "")
		w.must(r.Wait(w.ctx))
		w.holds(data, 4)
	})
}

func TestMemoryDoesNotGrowWithSizesOrWithTheQueue(t *testing.T) {
	for _, l := range []layout{"aa", "aA", "aabb apart"} {
		onFakes(t, l, func(w *world) {
			const size, calls = 40 << 20, 8
			src, dst, gate := w.alloc(size), w.alloc(size), w.newLatch()
			next, previous := (w.Rank()+1)%w.Size(), (w.Rank()+w.Size()-1)%w.Size()
			w.submit(gpu.Command{Kind: gpu.WaitValue, Src: gate.at, Value: 1})
			var last *tutti.Request
			for range calls {
				w.enqueue(tutti.AllToAll(dst, dst))
				last = w.enqueue(tutti.Send(src, next, 0), tutti.Recv(dst, previous, 0))
			}
			gate.Store(1)
			w.must(last.Wait(w.ctx))
			if used := w.fake.bytes("own") + w.fake.bytes("host") - 2*size; used >= 128<<20 {
				w.Errorf("on %s: %d MiB are in use", l, used>>20)
			}
		})
	}
}

// The program may free its buffers at any time, and peer access does not reach all of them.
func TestOfAnotherGPUOnlyTheWindowIsMapped(t *testing.T) {
	onFakes(t, "aA", func(w *world) {
		var sizes []int
		w.fake.spoilMapping = func(shared []byte) []byte {
			sizes = append(sizes, len(shared))
			return shared
		}
		everyOperation(20)(w)
		if !slices.Equal(sizes, []int{windowSize}) {
			w.Errorf("it mapped allocations of %v bytes", sizes)
		}
	})
}
