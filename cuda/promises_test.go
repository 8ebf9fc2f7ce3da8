package cuda

import (
	"bytes"
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// streamOrder queues a chain of operations behind a latch, each of which needs the one before.
func streamOrder(w *world) {
	const size, steps = 3 << 20, 5
	input, data, output, unused := w.alloc(size), w.alloc(size), w.alloc(size), w.alloc(1)
	w.upload(input, bytes.Repeat([]byte{1}, size))
	l := w.newLatch()
	w.submit(gpu.Command{Kind: gpu.WaitValue, Src: l.at, Value: 1})
	w.submit(gpu.Command{Kind: gpu.Memcpy, Dst: address(data), Src: address(input), Size: size})
	var requests []*tutti.Request
	want := byte(1)
	for range steps {
		requests = append(requests, w.enqueue(tutti.AllReduce(data, data, tutti.Sum)),
			w.enqueue(tutti.Send(data, (w.Rank()+1)%w.Size(), 0), tutti.Recv(input, (w.Rank()+w.Size()-1)%w.Size(), 0)))
		want *= byte(w.Size())
	}
	w.submit(gpu.Command{Kind: gpu.Memcpy, Dst: address(output), Src: address(input), Size: size})
	w.meet("queued")
	select {
	case <-requests[0].Done():
		w.Fatal("an operation ended before its stream got there")
	default:
	}
	// Freeing keeps every other thread from launching until the stream has drained.
	time.AfterFunc(time.Duration(50*(1+w.Rank()))*time.Millisecond, func() { l.Store(1) })
	w.must(w.device.Free(unused))
	w.holds(output, want)
	for _, r := range requests {
		w.must(r.Wait(w.ctx))
	}
}

func TestQueuedOperationsKeepTheOrderOfTheirStream(t *testing.T) {
	for _, l := range []layout{"aaa", "aab", "aaa apart", "aabb apart"} {
		onFakes(t, l, streamOrder)
	}
}

func TestStreamOrderOnAGPU(t *testing.T) {
	skipUnderSanitizer(t, "waits for each launch")
	for _, l := range []layout{"aaa", "aab", "aaa apart", "aabb apart"} {
		t.Run(string(l), func(t *testing.T) { onAGPU(t, l, streamOrder) })
	}
}

// deathAndGrowth loses a rank in the middle of queued operations, and replaces it.
func deathAndGrowth(victim int) func(*world) {
	return func(w *world) {
		size := 64 << 20
		if w.fake != nil || testing.Short() {
			size = 1 << 20
		}
		data := w.alloc(size)
		if w.Comm == nil {
			w.adopt(tutti.Join(w.ctx, w.collectID("grow"), 3, 2, w.options...))
		} else {
			w.sum(data, 1)
			w.meet("summed")
			if w.number == victim {
				time.AfterFunc(20*time.Millisecond, w.die)
			}
			var err error
			for op := tutti.AllReduce(data, data, tutti.Max); err == nil; {
				first, second := w.enqueue(op), w.enqueue(op)
				err = errors.Join(first.Wait(w.ctx), second.Wait(w.ctx))
			}
			if w.number == victim {
				w.drain()
				return
			}
			if culprit, ok := errors.AsType[*tutti.PeerError](err); !ok || culprit.Rank != victim || culprit.Op != "AllReduce" {
				w.Fatal("got", err)
			}
			w.adopt(w.Repair(w.ctx))
			w.drain()
			w.sum(data, 2)
			if w.Rank() == 0 {
				id, err := w.GrowID()
				w.postID("grow", id, err)
			}
			w.adopt(w.Grow(w.ctx, w.collectID("grow"), 3))
		}
		w.sum(data, 3)
		if w.Rank() > 0 {
			w.adopt(w.Shrink(w.ctx, []int{0}))
			w.sum(data, 4)
		}
	}
}

func TestAGroupGrowsBackAfterADeath(t *testing.T) {
	for _, l := range []layout{"aaa.", "aba.", "aaa. apart"} {
		for victim := range 2 {
			onFakes(t, l, deathAndGrowth(victim))
		}
	}
}

func TestAKillOnAGPU(t *testing.T) {
	skipUnderSanitizer(t, "takes a killed process for an error")
	for victim, name := range []string{"the launcher", "another"} {
		t.Run(name, func(t *testing.T) { onAGPU(t, "aaa.", deathAndGrowth(victim)) })
	}
	t.Run("apart", func(t *testing.T) { onAGPU(t, "aaa. apart", deathAndGrowth(1)) })
}

// lateLauncher holds the launcher up while the other rank gives up, and reuses its buffer.
func lateLauncher(w *world) {
	data := w.alloc(8 << 20)
	w.sum(data, 1)
	op := tutti.AllReduce(data, data, tutti.Sum)
	if w.Rank() == 1 {
		r := w.Start(w.ctx, op)
		w.collect("held")
		w.Abort()
		w.want(r.Wait(w.ctx), tutti.ErrAborted)
		w.upload(data, bytes.Repeat([]byte{77}, data.Len()))
		w.post("resume", "")
		w.collect("ended")
		w.holds(data, 77)
		return
	}
	var r *tutti.Request
	if w.fake != nil {
		w.fake.hold.Lock()
		launches := w.fake.launches.Load()
		r = w.enqueue(op)
		w.until("its kernel was due", func() bool { return w.fake.launches.Load() > launches })
		w.post("held", "")
		w.collect("resume")
		w.fake.hold.Unlock()
	} else {
		// A stream that waits keeps the kernel of Start from running, although its job is written
		// and nothing more is asked of the host.
		l := w.newLatch()
		w.must(w.driver.Submit(w.device.gpu.SharedStream(), []gpu.Command{{Kind: gpu.WaitValue, Src: l.at, Value: 1}}))
		r = w.Start(w.ctx, op)
		time.Sleep(200 * time.Millisecond)
		w.post("held", "")
		w.must(syscall.Kill(os.Getpid(), syscall.SIGSTOP))
		w.collect("resume")
		l.Store(1)
	}
	if err := r.Wait(w.ctx); err == nil {
		w.Error("the launcher succeeded")
	}
	w.Revoke()
	w.drain()
	w.post("ended", "")
}

func TestALateKernelLeavesBuffersThatWereGivenBackAlone(t *testing.T) { onFakes(t, "aa", lateLauncher) }

func TestAStoppedLauncherOnAGPU(t *testing.T) {
	skipUnderSanitizer(t, "waits for each launch")
	onAGPU(t, "aa", lateLauncher)
}

// foreignMemory frees and allocates as an application would, small sizes included, whose addresses come again.
func foreignMemory(w *world) {
	neighbour, err := w.driver.Alloc(512)
	w.must(err)
	for round, size := range []int{1024, 1024, 4096, 1024, 4 << 20, 4 << 20, 6 << 20} {
		at, err := w.driver.Alloc(size)
		w.must(err)
		at += 100
		inner, err := Wrap[byte](w.device, *(*unsafe.Pointer)(unsafe.Pointer(&at)), size-200)
		w.must(err)
		if w.fake != nil {
			w.fake.refusesExport.Store(round == 5)
		}
		w.sum(inner, byte(round+1))
		_, err = Wrap[float64](w.device, inner.Pointer(), size)
		w.want(err, tutti.ErrInvalidArgument)
		w.must(w.driver.Free(at - 100))
		if round > 3 {
			w.want(w.Do(w.ctx, tutti.AllReduce(inner, inner, tutti.Sum)), tutti.ErrInvalidArgument)
		}
	}
	w.must(w.driver.Free(neighbour), w.Do(w.ctx, tutti.Barrier()))
	if w.fake == nil {
		return
	}
	w.until("only the other rank's window was mapped", func() bool { return w.fake.count("mapped") <= 1 })
	kept := w.alloc(4 << 20)
	w.sum(kept, 1)
	w.meet("summed")
	if w.Rank() == 0 { // whose communicator stays open
		w.until("the closed rank's buffer was unmapped", func() bool { return w.fake.bytes("mapped") == windowSize })
	}
	w.must(w.Close())
	w.until("nothing was mapped", func() bool { return w.fake.count("mapped") == 0 })
}

func TestFreedMemoryIsUnmappedAndNeverUsedStale(t *testing.T) { onFakes(t, "aa", foreignMemory) }
func TestForeignMemoryOnAGPU(t *testing.T)                    { onAGPU(t, "aa", foreignMemory) }

func TestMismatchedCallsAreErrors(t *testing.T) {
	for words, ops := range map[string]func(b tutti.Buffer, rank int) tutti.Op{
		"AllReduce(9 uint8, Sum, in device memory)": func(b tutti.Buffer, rank int) tutti.Op {
			return tutti.AllReduce(b.Slice(0, 8+rank), b.Slice(0, 8+rank), tutti.Sum)
		},
		"AllReduce(8 uint8, Sum) ": func(b tutti.Buffer, rank int) tutti.Op {
			b = []tutti.Buffer{b.Slice(0, 8), tutti.BufferOf(make([]byte, 8))}[rank]
			return tutti.AllReduce(b, b, tutti.Sum)
		},
		"rank 1 sends 3 uint8 to rank 0, which expects 2": func(b tutti.Buffer, rank int) tutti.Op {
			return tutti.GatherV(b.Slice(0, 4), b.Slice(8, 10+rank), []int{2, 2}, nil, 0)
		},
		"Recv(9 uint8, tag 0, in device memory)": func(b tutti.Buffer, rank int) tutti.Op {
			return []tutti.Op{tutti.Send(b.Slice(0, 8), 1, 0), tutti.Recv(b.Slice(0, 9), 0, 0)}[rank]
		},
	} {
		for _, l := range []layout{"aa", "aA"} {
			onFakes(t, l, func(w *world) {
				data := w.alloc(16)
				w.sum(data, 1) // after which ranks on different GPUs take the fast path
				err := w.enqueue(ops(data, w.Rank())).Wait(w.ctx)
				w.want(err, tutti.ErrMismatch)
				if !strings.Contains(err.Error(), words) {
					w.Errorf("on %s: got %v, want %q", l, err, words)
				}
				w.Revoke()
				w.drain()
			})
		}
	}
}

func TestBadArgumentsHaveNoEffect(t *testing.T) {
	onFakes(t, "aa", func(w *world) {
		data, host := w.alloc(64), tutti.BufferOf(make([]byte, 64))
		bare, err := w.Split(w.ctx, 0, 0, WithDevice(nil))
		w.must(err)
		defer bare.Close()
		for _, err := range []error{
			w.Do(w.ctx, tutti.AllReduce(data, host, tutti.Sum)), w.Do(w.ctx, tutti.Send(data, 0, 0), tutti.Recv(host, 0, 0)),
			w.Do(w.ctx, tutti.Broadcast(data.Slice(1, 65), data, 0)), bare.Do(w.ctx, tutti.AllReduce(data, data, tutti.Sum)),
			Enqueue(w.ctx, w.Comm, 999, tutti.AllReduce(data, data, tutti.Sum)).Wait(w.ctx),
		} {
			w.want(err, tutti.ErrInvalidArgument)
		}
		_, err = Alloc[float32](w.device, -1)
		for _, err := range []error{
			err,
			w.device.Copy(data, host.Slice(0, 1)),
			w.device.Copy(data.Slice(1, 9), data.Slice(0, 8)),
			w.device.Scale(data, data, 2),
			w.device.Free(host),
		} {
			if record, ok := errors.AsType[*Error](err); !ok || record.Reason != InvalidInput || record.Backend != CUDA {
				w.Errorf("got %v", err)
			}
		}
		w.sum(data, 1)
	})
}

func TestADeadlineNamesTheRankWhoseStreamHasNotArrived(t *testing.T) {
	scenario := func(w *world) {
		data, l, ctx := w.alloc(64), w.newLatch(), w.ctx
		w.sum(data, 1)
		if w.Rank() == 2 {
			w.submit(gpu.Command{Kind: gpu.WaitValue, Src: l.at, Value: 1})
		} else if w.Rank() == 0 {
			var cancel func()
			ctx, cancel = context.WithTimeout(ctx, 200*time.Millisecond)
			defer cancel()
		}
		err := Enqueue(ctx, w.Comm, Stream(w.stream), tutti.AllReduce(data, data, tutti.Sum)).Wait(w.ctx)
		if wait, ok := errors.AsType[*tutti.WaitError](err); !ok || w.Rank() == 0 && !slices.Contains(wait.Absent, 2) {
			w.Errorf("got %v", err)
		}
		l.Store(1)
		w.Revoke()
		w.drain()
	}
	onFakes(t, "aaa", scenario)
	onFakes(t, "aaa apart", scenario)
}

func TestADeadlineNamesTheRankThatHasNotCalledThoughTheOwnStreamWasLate(t *testing.T) {
	onFakes(t, "aa", func(w *world) {
		data := w.alloc(64)
		w.sum(data, 1)
		if w.Rank() == 0 {
			ctx, cancel := context.WithTimeout(w.ctx, 500*time.Millisecond)
			defer cancel()
			w.compute(50 * time.Millisecond)
			err := Enqueue(ctx, w.Comm, Stream(w.stream), tutti.AllReduce(data, data, tutti.Sum)).Wait(w.ctx)
			if wait, ok := errors.AsType[*tutti.WaitError](err); !ok || !slices.Equal(wait.Absent, []int{1}) {
				w.Errorf("got %v", err)
			}
		}
		w.meet("timed out")
		w.Revoke()
		w.drain()
	})
}

func TestABrokenGPUFailsTheCommunicatorWithItsRank(t *testing.T) {
	for _, l := range []layout{"aa", "aA", "ab"} {
		for _, queued := range []bool{false, true} {
			onFakes(t, l, func(w *world) {
				data := w.alloc(64)
				w.sum(data, 1)
				if w.Rank() == 0 {
					w.collect("summed")
					w.fake.fail(errors.New("an uncorrectable ECC error"))
				} else {
					w.post("summed", "")
				}
				op := tutti.AllReduce(data, data, tutti.Sum)
				var r *tutti.Request
				if queued {
					r = w.enqueue(op)
				} else {
					r = w.Start(w.ctx, op)
				}
				err := r.Wait(w.ctx)
				if err == nil || !strings.Contains(err.Error(), "rank 0") ||
					!strings.Contains(err.Error(), "its GPU failed: an uncorrectable") {
					w.Errorf("got %v", err)
				}
			})
		}
	}
}
