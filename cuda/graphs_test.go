package cuda

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// capturer is a driver with which a test can make graphs.
type capturer interface {
	capture(s gpu.Stream, record func()) (graph, error)
}

type graph struct {
	launch  func(gpu.Stream) error
	destroy func() error
}

func (w *world) capture(record func()) graph {
	w.Helper()
	g, err := w.driver.(capturer).capture(w.stream, record)
	w.must(err)
	return g
}

// captureOps captures each operation as a call of its own.
func (w *world) captureOps(ops ...tutti.Op) graph {
	return w.capture(func() {
		for _, op := range ops {
			w.must(w.enqueue(op).Wait(w.ctx))
		}
	})
}

// everyOperationInAGraph replays each kind with changing inputs, and compares the bits with the CPU's.
func everyOperationInAGraph(w *world) {
	const most = 300_000 // elements, of which a message is then too long to go whole
	arena, random := w.alloc(2*4*w.Size()*most+4096), rand.New(rand.NewPCG(3, 0))
	step := w.newLatch()
	for i, kind := range kinds {
		typ := []elem.Type{elem.Float32, elem.BFloat16, elem.Int32}[i%3]
		t := newTrial(random, kind, typ, reductions(typ, w.Rank())[i%6], w.Rank(), w.Size(), most)
		if testing.Short() && w.fake == nil { // compute-sanitizer knows only what was mapped before a kernel was queued
			w.must(w.Do(w.ctx, t.ops(viewsOf(arena, typ))...))
		}
		g := w.capture(func() { w.must(w.enqueue(t.ops(viewsOf(arena, typ))...).Wait(w.ctx)) })
		for replay := range 3 {
			host := noise(uint64(i<<16|replay<<8|w.Rank()), t.size, typ)
			part := w.upload(arena, host)
			w.must(w.Do(w.ctx, t.ops(viewsOf(tutti.BufferOf(host), typ))...), g.launch(w.stream))
			step.Store(0)
			w.goesOn(w.follow(step))
			w.same(part, host, fmt.Sprintf("replay %d of %s", replay, t.name))
		}
		w.must(g.destroy())
	}
	w.must(w.Err())
}

func TestEveryOperationCanBeReplayed(t *testing.T) {
	for _, l := range []layout{"a", "aa", "aaa apart", "aa in one process", "ab", "aabb apart"} {
		t.Run(string(l), func(t *testing.T) { onFakes(t, l, everyOperationInAGraph) })
	}
}

func TestEveryOperationInAGraphOnAGPU(t *testing.T) {
	for _, l := range []layout{"a", "aa", "aa apart", "ab", "aabb"} {
		t.Run(string(l), func(t *testing.T) { onAGPU(t, l, everyOperationInAGraph) })
	}
}

// replaysAmongCalls queues replays and plain calls on two streams, and waits for none. The result shows their order.
func replaysAmongCalls(rounds int) func(*world) {
	return func(w *world) {
		data, received := w.alloc(8), w.alloc(8)
		w.sum(data, 1)
		want, n := byte(w.Size()), w.Size()
		sum, scaled := tutti.AllReduce(data, data, tutti.Sum), tutti.AllReduce(data, data, tutti.ScaledSum(5))
		ring := []tutti.Op{tutti.Send(data, (w.Rank()+1)%n, 0), tutti.Recv(received, (w.Rank()+n-1)%n, 0)}
		fast, mixed := w.captureOps(sum, sum, sum), w.captureOps(sum, scaled, tutti.Barrier(), sum)
		messages := w.capture(func() { w.must(w.enqueue(ring...).Wait(w.ctx)) })
		other, err := w.driver.NewStream()
		w.must(err)
		random, streams := rand.New(rand.NewPCG(4, 0)), []gpu.Stream{w.stream, other}
		for range rounds {
			switch stream := streams[random.IntN(2)]; random.IntN(3) {
			case 0:
				w.must(fast.launch(stream))
				want *= byte(n * n * n)
			case 1:
				w.must(mixed.launch(stream))
				want *= byte(5 * n * n * n)
			default:
				Enqueue(w.ctx, w.Comm, Stream(stream), tutti.AllReduce(data.Slice(0, 7), data.Slice(0, 7), tutti.Sum))
				want *= byte(n)
			}
		}
		w.enqueue(tutti.Barrier())
		w.must(messages.launch(w.stream), w.enqueue(ring...).Wait(w.ctx), messages.launch(w.stream))
		w.drain()
		w.holds(received.Slice(0, 7), want)
		w.must(fast.destroy(), mixed.destroy(), messages.destroy())
		w.sum(tutti.BufferOf(make([]byte, 8)), 1) // the call histories are still the same
		w.sum(data, 2)
	}
}

func TestReplaysKeepTheirPlaceAmongOtherCalls(t *testing.T) {
	for _, l := range []layout{"aaa", "aaa apart", "aab"} {
		t.Run(string(l), func(t *testing.T) { onFakes(t, l, replaysAmongCalls(60)) })
	}
}

func TestReplaysAmongCallsOnAGPU(t *testing.T) {
	skipUnderSanitizer(t, "waits for each launch")
	for _, l := range []layout{"aaa", "aaa apart", "aab"} {
		t.Run(string(l), func(t *testing.T) { onAGPU(t, l, replaysAmongCalls(30)) })
	}
}

func TestTheGPUMayRunFarAheadOfTheHost(t *testing.T) {
	onFakes(t, "aA", func(w *world) {
		data := w.alloc(1)
		w.sum(data, 1)
		g := w.captureOps(tutti.AllReduce(data, data, tutti.Max))
		for range gpu.ReplayLogLength + 100 {
			w.must(g.launch(w.stream))
		}
		w.must(g.destroy(), w.enqueue(tutti.AllReduce(data, data, tutti.Sum)).Wait(w.ctx))
		w.holds(data, 4)
	})
}

// deathInAReplay loses a rank while the others have replays queued.
func deathInAReplay(w *world) {
	data, step := w.alloc(1<<20), w.newLatch()
	w.sum(data, 1)
	g := w.captureOps(tutti.AllReduce(data, data, tutti.Max), tutti.Broadcast(data, data, 0))
	w.must(g.launch(w.stream))
	w.drain()
	w.meet("replayed")
	if w.Rank() == 1 {
		w.collect("launched 0")
		w.die()
		return
	}
	w.must(g.launch(w.stream), g.launch(w.stream))
	w.follow(step)
	w.post(fmt.Sprint("launched ", w.Rank()), "")
	w.until("the communicator failed", func() bool { return w.Err() != nil })
	if culprit, ok := errors.AsType[*tutti.PeerError](w.Err()); !ok || culprit.Rank != 1 {
		w.Fatal("got", w.Err())
	}
	w.staysHeld(step)
	old := w.Comm
	w.adopt(w.Repair(w.ctx))
	w.goesOn(step)
	_ = old.Close()
	w.must(g.launch(w.stream)) // it does nothing, and uses no memory that has been freed
	w.drain()
	w.must(g.destroy())
	w.sum(data, 2)
}

func TestADeathInAReplayHoldsTheStream(t *testing.T) {
	for _, l := range []layout{"aaa", "aaa apart", "aba"} {
		t.Run(string(l), func(t *testing.T) { onFakes(t, l, deathInAReplay) })
	}
}

func TestADeathInAReplayOnAGPU(t *testing.T) {
	skipUnderSanitizer(t, "takes a killed process for an error")
	for _, l := range []layout{"aaa", "aaa apart", "aba"} {
		t.Run(string(l), func(t *testing.T) { onAGPU(t, l, deathInAReplay) })
	}
}

func TestAReplayThatCannotSucceedIsAnError(t *testing.T) {
	for name, c := range map[string]struct {
		other func(w *world, data tutti.Buffer)
		want  error
	}{
		"another call": {func(w *world, data tutti.Buffer) {
			w.want(w.enqueue(tutti.AllReduce(data, data, tutti.Min)).Wait(w.ctx), tutti.ErrMismatch)
		}, tutti.ErrMismatch},
		"a peer that has closed": {func(w *world, _ tutti.Buffer) { w.must(w.Close()) }, tutti.ErrClosed},
		"a peer that is late":    {func(*world, tutti.Buffer) {}, context.DeadlineExceeded},
	} {
		for _, l := range []layout{"aa", "aA", "ab"} {
			t.Run(fmt.Sprint(name, " on ", l), func(t *testing.T) {
				onFakes(t, l, func(w *world) {
					data, step := w.alloc(8), w.newLatch()
					w.sum(data, 1)
					w.meet("summed")
					if w.Rank() == 1 {
						c.other(w, data)
						w.collect("failed")
						return
					}
					queueing := &gpu.Queueing{Stream: w.stream}
					if errors.Is(c.want, context.DeadlineExceeded) {
						queueing.ReplayTimeout = 50 * time.Millisecond
					}
					g := w.capture(func() {
						ops := []tutti.Op{tutti.AllReduce(data, data, tutti.Sum)}
						w.must(submit(w.ctx, w.Comm, ops, communicator.SubmitOptions{Queueing: queueing}).Wait(w.ctx))
					})
					w.must(g.launch(w.stream))
					w.follow(step)
					w.until("the communicator failed", func() bool { return w.Err() != nil })
					w.want(w.Err(), c.want)
					w.staysHeld(step)
					w.post("failed", "")
					w.Abort()
					w.goesOn(step)
				})
			})
		}
	}
}

func TestAGraphKeepsItsMemoryUntilItIsDestroyed(t *testing.T) {
	for _, l := range []layout{"aA", "ab"} {
		onFakes(t, l, func(w *world) {
			data := w.alloc(8)
			before := w.fake.bytes("own") + w.fake.bytes("host")
			w.sum(data, 1)
			g := w.captureOps(tutti.AllReduce(data, data, tutti.Sum), tutti.Barrier())
			w.must(w.Close())
			gpu.Settle(w.ctx)
			w.must(g.launch(w.stream)) // the fake panics at an address that has been freed
			w.drain()
			w.must(g.destroy())
			w.until("all was freed", func() bool {
				gpu.Settle(w.ctx)
				return w.fake.bytes("own")+w.fake.bytes("host") <= before && w.fake.count("mapped") == 0
			})
		})
	}
}

// lateFirstReplay has a communicator's first operation be a replay that its stream reaches late. The library then unmaps
// the peer's sample, and so waits for that stream, before it has mapped what the replay needs. The rank closes meanwhile.
func lateFirstReplay(w *world) {
	data, received := w.upload(w.alloc(8), bytes.Repeat([]byte{3}, 8)), w.alloc(8)
	g := w.capture(func() {
		w.must(w.enqueue(tutti.AllReduce(data, data, tutti.Sum)).Wait(w.ctx))
		w.must(w.enqueue(tutti.Send(data, 1-w.Rank(), 0), tutti.Recv(received, 1-w.Rank(), 0)).Wait(w.ctx))
	})
	w.compute(400 * time.Millisecond) // four intervals between cleanup passes
	w.must(g.launch(w.stream), w.Close())
	w.drain()
	w.holds(received, 6)
	w.must(g.destroy())
}

func TestAReplayOutlastsBackgroundFreesAndIsFinishedByClose(t *testing.T) {
	for _, l := range []layout{"aa", "aA", "ab"} {
		t.Run(string(l), func(t *testing.T) { onFakes(t, l, lateFirstReplay) })
	}
}

func TestALateFirstReplayOnAGPU(t *testing.T) {
	skipUnderSanitizer(t, "waits for each launch")
	for _, l := range []layout{"aa", "aa apart"} {
		t.Run(string(l), func(t *testing.T) { onAGPU(t, l, lateFirstReplay) })
	}
}

func TestNothingIsCapturedOnAFailedCommunicator(t *testing.T) {
	onFakes(t, "a", func(w *world) {
		data := w.alloc(8)
		w.Revoke()
		w.capture(func() {
			r := w.enqueue(tutti.AllReduce(data, data, tutti.Sum))
			if !operation.Ended(r.Done()) {
				w.Error("the request had not ended when it was returned")
			}
			w.want(r.Wait(w.ctx), tutti.ErrAborted)
		})
	})
}

// captureAmidCleanup keeps a capture open while another communicator maps memory, and while the library frees and unmaps.
func captureAmidCleanup(w *world) {
	data := w.alloc(4 << 20)
	ending, err := w.Split(w.ctx, 0, 0)
	w.must(err)
	busy, err := w.Split(w.ctx, 0, 0)
	w.must(err)
	defer busy.Close()
	other := w.alloc(4 << 20)
	w.must(ending.Do(w.ctx, tutti.AllToAll(other, other)))
	w.upload(data, bytes.Repeat([]byte{3}, data.Len()))
	g := w.capture(func() {
		w.must(w.enqueue(tutti.AllReduce(data, data, tutti.Sum)).Wait(w.ctx))
		background := make(chan error)
		go func() { background <- errors.Join(ending.Close(), busy.Do(w.ctx, tutti.AllToAll(other, other))) }()
		w.must(<-background)
		time.Sleep(400 * time.Millisecond) // four intervals between cleanup passes
		w.must(w.enqueue(tutti.AllReduce(data, data, tutti.Sum)).Wait(w.ctx))
	})
	w.must(g.launch(w.stream))
	w.drain()
	w.holds(data, 12)
	w.must(g.destroy())
}

func TestBackgroundCallsSpoilNoCaptureOnAGPU(t *testing.T) {
	skipUnderSanitizer(t, "knows only what was mapped before a kernel was queued")
	for _, l := range []layout{"aa", "aa apart", "ab"} {
		t.Run(string(l), func(t *testing.T) { onAGPU(t, l, captureAmidCleanup) })
	}
}
