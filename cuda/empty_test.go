package cuda

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// enqueueAsC queues operations in the way of the C library's tuttiEnqueue.
func (w *world) enqueueAsC(ops ...tutti.Op) *tutti.Request {
	queueing := &gpu.Queueing{Stream: w.stream, Reports: true}
	return submit(w.ctx, w.Comm, ops, communicator.SubmitOptions{Queueing: queueing, AllowOverlap: true})
}

// null returns an empty device buffer that has no address.
func (w *world) null() tutti.Buffer {
	b, err := Wrap[byte](w.device, nil, 0)
	w.must(err)
	return b
}

func TestEmptyOperationsStayOnTheirStream(t *testing.T) {
	for _, l := range []layout{"aa", "aA", "ab"} {
		t.Run(string(l), func(t *testing.T) {
			onFakes(t, l, func(w *world) {
				none, other := w.null(), 1-w.Rank()
				for i, ops := range [][]tutti.Op{
					{tutti.AllReduce(none, none, tutti.Sum)},
					{tutti.AllGather(none, none)},
					{tutti.ReduceScatter(none, none, tutti.Sum)},
					{tutti.AllToAll(none, none)},
					{tutti.Send(none, other, 0), tutti.Recv(none, other, 0)},
				} {
					name, step := fmt.Sprint("queued ", i), w.newLatch()
					if w.Rank() == 1 {
						w.collect(name)
					}
					r := w.enqueueAsC(ops...)
					w.follow(step)
					if w.Rank() == 0 {
						time.Sleep(10 * time.Millisecond) // a stream that does not wait would take microseconds
						if step.Load() != 0 {
							w.Errorf("the stream went past call %d before the other rank had made it", i)
						}
						w.post(name, "")
					}
					w.must(r.Wait(w.ctx))
					w.goesOn(step)
				}
			})
		})
	}
}

func TestARankWithOnlyEmptyBuffersMeetsThoseWithData(t *testing.T) {
	for _, l := range []layout{"aaa", "aAa", "aab"} {
		t.Run(string(l), func(t *testing.T) {
			onFakes(t, l, func(w *world) {
				dst, src, counts := w.null(), w.null(), []int{0, 0, 0}
				if w.Rank() > 0 {
					dst, counts = w.alloc(4), []int{0, 2, 2}
					src = w.upload(w.alloc(4), bytes.Repeat([]byte{byte(w.Rank())}, 4))
				}
				w.must(w.enqueueAsC(tutti.AllToAllV(dst, src, counts, nil, counts, nil)).Wait(w.ctx))
				w.drain()
				if w.Rank() > 0 && !bytes.Equal(w.download(dst), []byte{1, 1, 2, 2}) {
					w.Errorf("rank %d got %v", w.Rank(), w.download(dst))
				}
			})
		})
	}
}

func TestACallThatReportsAFailureHoldsNoStream(t *testing.T) {
	onFakes(t, "aa", func(w *world) {
		data := w.alloc(8)
		w.meet("ready")
		if w.Rank() == 1 {
			w.Revoke()
			return
		}
		w.until("the failure came", func() bool { return w.Err() != nil })
		r := w.enqueueAsC(tutti.AllReduce(data, data, tutti.Sum))
		if !operation.Ended(r.Done()) {
			w.Error("the request had not ended when it was returned")
		}
		w.want(r.Wait(w.ctx), tutti.ErrAborted)
		w.drain()
	})
}
