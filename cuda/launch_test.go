package cuda

import (
	"bytes"
	"testing"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// These tests cover how NCCL's C ABI queues a collective, which is without a request.

func (w *world) runtime() *communicator.Communicator { return (*communicator.Communicator)(w.Comm) }

func (w *world) launch(op tutti.Op) bool {
	return w.runtime().Launch(&operation.Descriptors([]tutti.Op{op})[0], w.stream)
}

// Each rank launches different ones of the calls, and a collective on host memory comes between them.
func launchesAmongCalls(w *world) {
	data, onHost := w.alloc(3000), tutti.BufferOf(make([]byte, 8))
	doubling := tutti.AllReduce(data, data, tutti.Sum)
	if w.launch(doubling) {
		w.Fatal("a collective was launched before the windows were mapped")
	}
	w.mapWindowsForSanitizer(data)
	w.upload(data, bytes.Repeat([]byte{1}, data.Len()))
	w.must(w.enqueue(doubling).Wait(w.ctx))
	for i := range 6 {
		if (i+w.Rank())%3 == 0 {
			w.enqueue(doubling)
		} else if !w.launch(doubling) {
			w.Fatalf("call %d was not launched", i)
		}
		if i == 3 {
			w.sum(onHost, 4)
		}
	}
	w.must((*tutti.Request)(w.runtime().CatchUp()).Wait(w.ctx))
	w.drain()
	w.holds(data, 128)
}

func TestLaunchesAmongCalls(t *testing.T) { onFakes(t, "aA", launchesAmongCalls) }

func TestLaunchesAmongCallsOnAGPU(t *testing.T) { onAGPU(t, "aa apart", launchesAmongCalls) }

func TestAFailureHoldsTheStreamOfALaunch(t *testing.T) {
	onFakes(t, "aA", func(w *world) {
		data, step := w.alloc(3000), w.newLatch()
		w.must(w.enqueue(tutti.AllReduce(data, data, tutti.Sum)).Wait(w.ctx))
		if w.Rank() == 1 {
			w.collect("launched")
			w.Revoke()
			return
		}
		w.upload(data, bytes.Repeat([]byte{5}, data.Len()))
		if !w.launch(tutti.AllReduce(data, data, tutti.Sum)) {
			w.Fatal("the call was not launched")
		}
		w.follow(step)
		w.post("launched", "")
		w.want((*tutti.Request)(w.runtime().CatchUp()).Wait(w.ctx), tutti.ErrAborted)
		w.staysHeld(step)
		w.Abort()
		w.goesOn(step)
		w.holds(data, 5)
	})
}

func TestLaunchesGiveBackTheirRoom(t *testing.T) {
	onFakes(t, "aa in one process", func(w *world) {
		data := w.alloc(8)
		op := tutti.AllReduce(data, data, tutti.Max)
		w.must(w.enqueue(op).Wait(w.ctx))
		for round := range 3 {
			for i := range 200 {
				if !w.launch(op) {
					w.Fatalf("call %d of round %d was not launched", i, round)
				}
			}
			w.must((*tutti.Request)(w.runtime().CatchUp()).Wait(w.ctx))
		}
	})
}
