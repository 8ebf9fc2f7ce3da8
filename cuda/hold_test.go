package cuda

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/elastic"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// follow queues something that stands for an optimizer's step, and returns the latch that it sets.
func (w *world) follow(l latch) latch {
	w.submit(gpu.Command{Kind: gpu.WriteValue, Dst: l.at, Value: 1})
	return l
}

func (w *world) staysHeld(step latch) {
	w.Helper()
	time.Sleep(30 * time.Millisecond) // a stream that was let go would take microseconds
	if step.Load() != 0 {
		w.Fatalf("process %d: the stream went on past a failed operation", w.number)
	}
}

func (w *world) goesOn(step latch) {
	w.Helper()
	w.until("the stream went on", func() bool { return step.Load() == 1 })
}

// abandoned has rank 0 queue an operation that rank 1 never joins, and returns what is queued behind it.
func (w *world) abandoned(op tutti.Op) latch {
	step := w.newLatch()
	if w.Rank() != 0 {
		w.collect("queued")
		w.Revoke()
		return step
	}
	r := w.enqueue(op)
	w.follow(step)
	w.post("queued", "")
	w.want(r.Wait(w.ctx), tutti.ErrAborted)
	w.staysHeld(step)
	return step
}

func TestAFailureHoldsTheStreamOfEveryKindOfOperation(t *testing.T) {
	for name, op := range map[string]func(b tutti.Buffer) tutti.Op{
		"AllReduce": func(b tutti.Buffer) tutti.Op { return tutti.AllReduce(b, b, tutti.Sum) },
		"Broadcast": func(b tutti.Buffer) tutti.Op { return tutti.Broadcast(b, b, 1) },
		"Barrier":   func(tutti.Buffer) tutti.Op { return tutti.Barrier() },
		"Send":      func(b tutti.Buffer) tutti.Op { return tutti.Send(b, 1, 0) },
		"Recv":      func(b tutti.Buffer) tutti.Op { return tutti.Recv(b, 1, 0) },
	} {
		for _, l := range []layout{"aa", "aA", "ab"} {
			t.Run(fmt.Sprint(name, " on ", l), func(t *testing.T) {
				onFakes(t, l, func(w *world) {
					data := w.alloc(4 << 20)
					w.sum(data, 1) // after which ranks on different GPUs take the fast path
					w.upload(data, bytes.Repeat([]byte{5}, data.Len()))
					step := w.abandoned(op(data))
					if w.Rank() == 0 {
						w.holds(data, 5)
						w.Abort()
						w.goesOn(step)
					}
				})
			})
		}
	}
}

func TestOnlyTheProgramsOwnAbortLetsAStreamGoOn(t *testing.T) {
	for name, release := range map[string]func(*world){
		"Abort":  (*world).Abort,
		"Revoke": (*world).Revoke,
		"Close":  func(w *world) { w.want(w.Close(), tutti.ErrAborted) },
		"Repair": func(w *world) { w.adopt(w.Repair(w.ctx)) },
		"Shrink": func(w *world) { w.adopt(w.Shrink(w.ctx, []int{1}, tutti.WithAbort())) },
	} {
		t.Run(name, func(t *testing.T) {
			onFakes(t, "aa", func(w *world) {
				data := w.alloc(64)
				step := w.abandoned(tutti.AllReduce(data, data, tutti.Sum))
				if w.Rank() == 1 {
					_ = w.Close()
					return
				}
				child, err := w.Shrink(w.ctx, []int{1})
				w.must(err)
				w.must(child.Close())
				w.staysHeld(step)
				release(w)
				w.goesOn(step)
			})
		})
	}
}

// The receiver's kernel runs after the sender has taken its buffer back, and so copies nothing.
func TestAReceiveThatFindsTheAbortFlagSetHoldsItsStream(t *testing.T) {
	onFakes(t, "aa", func(w *world) {
		data, step := w.alloc(64), w.newLatch()
		if w.Rank() == 1 {
			r := w.Start(w.ctx, tutti.Send(data, 0, 0))
			w.collect("due")
			w.Abort()
			w.want(r.Wait(w.ctx), tutti.ErrAborted)
			w.post("aborted", "")
			return
		}
		w.fake.hold.Lock()
		launches := w.fake.launches.Load()
		r := w.enqueue(tutti.Recv(data, 1, 0))
		w.follow(step)
		w.until("its kernel was due", func() bool { return w.fake.launches.Load() > launches })
		w.post("due", "")
		w.collect("aborted")
		w.fake.hold.Unlock()
		w.want(r.Wait(w.ctx), tutti.ErrAborted)
		w.staysHeld(step)
		w.Abort()
		w.goesOn(step)
	})
}

func TestACallThatCannotBeQueuedEndsAtOnce(t *testing.T) {
	for name, c := range map[string]struct {
		layout layout
		spoil  func(*world)
		words  string
	}{
		"no memory for the ring":   {"ab", func(w *world) { w.fake.isFull.Store(true) }, "out of memory"},
		"no memory for the window": {"aa", func(w *world) { w.fake.isFull.Store(true) }, "out of memory"},
		"an earlier failure": {"aa", func(w *world) {
			w.post("fail now", "")
			w.until("the communicator failed", func() bool { return w.Err() != nil })
		}, "rank 1"},
	} {
		for _, reports := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", reported: ", reports), func(t *testing.T) {
				onFakes(t, c.layout, func(w *world) {
					data, step := w.alloc(4<<20), w.newLatch()
					op := tutti.AllToAll(data, data)
					if w.Rank() == 1 && c.words == "rank 1" {
						w.collect("fail now")
						w.Revoke()
					}
					if w.Rank() == 1 {
						if err := w.Do(w.ctx, op); err == nil || !strings.Contains(err.Error(), c.words) {
							w.Error("the peer got", err)
						}
						return
					}
					c.spoil(w)
					queueing := &gpu.Queueing{Stream: w.stream, Reports: reports}
					r := submit(w.ctx, w.Comm, []tutti.Op{op}, communicator.SubmitOptions{Queueing: queueing})
					select {
					case <-r.Done():
					default:
						w.Fatal("the call returned with its request pending")
					}
					if err := r.Wait(w.ctx); err == nil || !strings.Contains(err.Error(), c.words) {
						w.Error("got", err)
					}
					w.follow(step)
					if !reports {
						w.staysHeld(step)
						w.Abort()
					}
					w.goesOn(step)
				})
			})
		}
	}
}

// heldAndLocked holds a stream, with a thread that waits for it inside the driver. Another communicator is repaired meanwhile.
func heldAndLocked(w *world) {
	data, unused := w.alloc(64), w.alloc(1)
	other, err := w.Split(w.ctx, 0, 0)
	w.must(err)
	defer other.Close()
	w.sum(data, 1)
	step := w.abandoned(tutti.AllReduce(data, data, tutti.Sum))
	freed := make(chan error, 1)
	go func() { freed <- w.device.Free(unused) }()
	time.Sleep(50 * time.Millisecond) // until that has taken the driver's lock, which nothing shows
	repaired, err := other.Repair(w.ctx)
	w.must(err)
	if w.Rank() == 0 {
		w.staysHeld(step)
	}
	w.Abort()
	w.must(<-freed)
	w.adopt(repaired, nil)
	w.sum(data, 1)
}

func TestAHeldStreamBlocksNeitherAnAbortNorAnotherRepair(t *testing.T) {
	onFakes(t, "aa", heldAndLocked)
	onFakes(t, "aA", heldAndLocked)
}

func TestAHeldStreamOnAGPU(t *testing.T) {
	skipUnderSanitizer(t, "waits for each launch")
	for _, l := range []layout{"aa", "aa apart"} {
		t.Run(string(l), func(t *testing.T) { onAGPU(t, l, heldAndLocked) })
	}
}

type logLines chan string

func (l logLines) Write(line []byte) (int, error) {
	l <- string(line)
	return len(line), nil
}

func TestTheCauseOfAHoldIsLoggedOnce(t *testing.T) {
	lines := make(logLines, 100)
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(lines, nil)))
	onFakes(t, "aa", func(w *world) {
		w.adopt(w.Split(w.ctx, 0, 0, tutti.WithLogLevel(slog.LevelWarn)))
		data := w.alloc(64)
		w.abandoned(tutti.AllReduce(data, data, tutti.Sum))
		if w.Rank() == 0 {
			w.want(w.enqueue(tutti.Barrier()).Wait(w.ctx), tutti.ErrAborted)
		}
	})
	if len(lines) != 1 {
		t.Fatalf("%d lines were logged", len(lines))
	}
	if line := <-lines; !strings.Contains(line, "stream is held") || !strings.Contains(line, "rank 1") {
		t.Error("got", line)
	}
}

type noState struct{}

func (noState) MarshalBinary() ([]byte, error) { return nil, nil }
func (noState) UnmarshalBinary([]byte) error   { return nil }

// A step may wait for its stream, since a failure keeps it from being applied. That holds for a repaired group too.
func TestAnElasticStepGetsItsStreamBack(t *testing.T) {
	onFakes(t, "a", func(w *world) {
		options := append(w.options, tutti.WithSecret("of this test alone"))
		group, err := elastic.Open(w.ctx, elastic.Config{State: noState{}}, options...)
		w.must(err)
		defer group.Close()
		data := w.alloc(64)
		var attempts, applied atomic.Int32
		w.must(group.Step(w.ctx, func(ctx context.Context, c *tutti.Comm) error {
			if attempts.Add(1) > 2 {
				return nil
			}
			ctx, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
			defer cancel()
			r := Enqueue(ctx, c, Stream(w.stream), tutti.Recv(data, 0, 0))
			w.drain()
			if !errors.Is(r.Wait(w.ctx), context.DeadlineExceeded) {
				w.Error("the receive did not fail")
			}
			return nil
		}, func() error {
			applied.Store(attempts.Load())
			return nil
		}))
		if applied.Load() != 3 {
			w.Errorf("attempt %d was applied", applied.Load())
		}
	})
}
