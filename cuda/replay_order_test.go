package cuda

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// These tests cover how replays, of which tutti is not told, meet the rest of what a rank does.

// compute holds the stream up for a while, as a long kernel would.
func (w *world) compute(d time.Duration) {
	gate := w.newLatch()
	time.AfterFunc(d, func() { gate.Store(1) })
	w.submit(gpu.Command{Kind: gpu.WaitValue, Src: gate.at, Value: 1})
}

// startsAroundAReplay has all ranks make the same calls at different times. The calls have one shape, so only their order tells them apart.
func startsAroundAReplay(w *world) {
	const size, lateness = 64, 50 * time.Millisecond
	replayed := w.alloc(size)
	w.sum(replayed, 1)
	g := w.captureOps(tutti.AllReduce(replayed, replayed, tutti.Sum))
	onDevice, onHost := w.alloc(4*size), tutti.BufferOf(make([]byte, 4*size))
	for _, started := range []tutti.Buffer{onDevice, onHost} {
		w.upload(replayed, bytes.Repeat([]byte{10}, size))
		w.upload(started, bytes.Repeat([]byte{1}, started.Len()))
		var requests []*tutti.Request
		start := func() {
			part := started.Slice(len(requests)*size, (len(requests)+1)*size)
			requests = append(requests, w.Start(w.ctx, tutti.AllReduce(part, part, tutti.Sum)))
		}
		time.Sleep(time.Duration(w.Rank()) * lateness)
		start()
		start()
		if w.Rank() == 1 {
			w.compute(lateness)
		}
		w.must(g.launch(w.stream))
		start()
		start()
		for _, r := range requests {
			w.must(r.Wait(w.ctx))
		}
		w.drain()
		w.holds(started, 2)
		w.holds(replayed, 20)
	}
	w.must(g.destroy())
}

func TestStartsKeepTheirPlacesAroundAReplay(t *testing.T) {
	for _, l := range []layout{"aa", "aA", "ab"} {
		t.Run(string(l), func(t *testing.T) { onFakes(t, l, startsAroundAReplay) })
	}
}

func TestStartsKeepTheirPlacesAroundAReplayOnAGPU(t *testing.T) {
	skipUnderSanitizer(t, "waits for each launch")
	for _, l := range []layout{"aa", "aa apart", "ab"} {
		t.Run(string(l), func(t *testing.T) { onAGPU(t, l, startsAroundAReplay) })
	}
}

// replaysAcrossASuspension is what a server does that sleeps and wakes.
func replaysAcrossASuspension(w *world) {
	data, x := w.alloc(64), w.runtime().GPU()
	for round := range 2 {
		w.sum(data, 1)
		g := w.captureOps(tutti.AllReduce(data, data, tutti.Sum))
		w.must(g.launch(w.stream), g.launch(w.stream), g.launch(w.stream))
		w.drain()
		w.holds(data, 16)
		w.must(g.destroy())
		w.until("the graph was forgotten", func() bool { return !x.HasGraphs() })
		w.must(x.Suspend(w.ctx, w.Err))
		w.meet(fmt.Sprint("suspended", round))
		w.must(x.Resume(true))
	}
}

func TestReplaysAcrossASuspension(t *testing.T) { onFakes(t, "aA", replaysAcrossASuspension) }

func TestReplaysAcrossASuspensionOnAGPU(t *testing.T) {
	onAGPU(t, "aa apart", replaysAcrossASuspension)
}

// A free that began after rank 0's launch would wait for its stream, and block the launch that this stream waits for.
func freeBetweenLaunches(w *world) {
	data := w.alloc(64)
	child, err := w.Split(w.ctx, 0, 0)
	w.must(err, child.Do(w.ctx, tutti.AllReduce(data, data, tutti.Max)))
	w.sum(data, 1)
	g := w.captureOps(tutti.AllReduce(data, data, tutti.Sum))
	w.meet("captured")
	w.must(child.Close())
	if w.Rank() == 0 {
		w.compute(300 * time.Millisecond)
	} else {
		time.Sleep(250 * time.Millisecond) // more than two intervals between cleanup passes
	}
	w.must(g.launch(w.stream))
	w.drain()
	w.holds(data, 4)
	w.must(g.destroy())
}

func TestNoFreeComesBetweenTheLaunchesOfOneProcess(t *testing.T) {
	onFakes(t, "aa in one process", freeBetweenLaunches)
}

func TestNoFreeComesBetweenTheLaunchesOfOneProcessOnAGPU(t *testing.T) {
	skipUnderSanitizer(t, "waits for each launch")
	onAGPU(t, "aa in one process", freeBetweenLaunches)
}

func TestAReplayDoesNotOvertakeAStartOnHostMemory(t *testing.T) {
	for _, l := range []layout{"aA", "ab"} {
		onFakes(t, l, func(w *world) {
			data, host := w.alloc(64), tutti.BufferOf(make([]byte, 64))
			w.sum(data, 1)
			g := w.captureOps(tutti.AllReduce(data, data, tutti.Max))
			for range 2000 {
				started := w.Start(w.ctx, tutti.AllReduce(host, host, tutti.Max))
				w.must(g.launch(w.stream), started.Wait(w.ctx))
			}
			w.drain()
			w.must(g.destroy())
		})
	}
}

func TestACallBehindAReplayThatOneRankLeavesOut(t *testing.T) {
	for _, l := range []layout{"aa", "aA", "ab"} {
		onFakes(t, l, func(w *world) {
			data, freed := w.alloc(64), w.alloc(4<<20)
			w.sum(data, 1)
			g := w.captureOps(tutti.AllReduce(data, data, tutti.Sum))
			w.must(w.device.Free(freed))
			if w.Rank() == 0 {
				w.must(g.launch(w.stream))
				ctx, cancel := context.WithTimeout(w.ctx, 300*time.Millisecond)
				defer cancel()
				w.want(w.Do(ctx, tutti.Broadcast(data, data, 99)), tutti.ErrInvalidArgument)
				w.want(w.Do(ctx, tutti.AllReduce(freed, freed, tutti.Max)), tutti.ErrInvalidArgument)
				w.must(w.Err())
				err := w.Do(ctx, tutti.Barrier())
				if wait, ok := errors.AsType[*tutti.WaitError](err); !ok || !slices.Equal(wait.Absent, []int{1}) {
					w.Errorf("got %v", err)
				}
			}
			w.meet("timed out")
			w.Revoke()
			w.drain()
			w.must(g.destroy())
		})
	}
}

// A request of the C library's has a context of its own.
func TestARequestsOwnTimeoutCoversTheWaitForAReplay(t *testing.T) {
	onFakes(t, "aA", func(w *world) {
		data, host := w.alloc(64), tutti.BufferOf(make([]byte, 64))
		w.sum(data, 1)
		g := w.captureOps(tutti.AllReduce(data, data, tutti.Sum))
		if w.Rank() == 0 {
			w.must(g.launch(w.stream))
			defer context.AfterFunc(w.ctx, w.Revoke)()
			options := communicator.SubmitOptions{OwnContext: true, Timeout: 300 * time.Millisecond}
			request := submit(context.Background(), w.Comm, []tutti.Op{tutti.AllReduce(host, host, tutti.Max)}, options)
			w.want(request.Wait(context.Background()), context.DeadlineExceeded)
		}
		w.meet("timed out")
		w.Revoke()
		w.drain()
		w.must(g.destroy())
	})
}
