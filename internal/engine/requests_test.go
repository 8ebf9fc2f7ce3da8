package engine

import (
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/progress"
	"github.com/tutti-ccl/tutti/internal/testutil/need"
)

// undriven returns an engine whose progress thread is the test, with some receives that nothing will match.
func undriven(t *testing.T, receives int, program Program) (*Engine, []*Request) {
	e := New(Config{Size: 2, System: progress.OS{}})
	e.thread.Stop(progress.Func(func() {}))
	e.thread.Seal() // so that the end of the context posts nothing
	requests := make([]*Request, receives)
	for tag := range requests {
		recv := operation.Checked{Peer: 1, Tag: tag}
		recv.Kind = operation.Recv
		r := NewRequest([]operation.Checked{recv})
		r.operations[0].Program = program
		r.ctx = t.Context()
		requests[tag] = r
		e.admit(r)
	}
	return e, requests
}

func TestRequestsShareTheWatchOfTheirContextAndTheLastEndsIt(t *testing.T) {
	e, requests := undriven(t, 4*maxPolled, nil)
	e.review(time.Time{})
	if e.requests.list.polled != maxPolled || e.requests.firstToPoll() != requests[3*maxPolled] || len(e.requests.contexts.byDone) != 1 {
		t.Errorf("%d requests are polled, with %d watches", e.requests.list.polled, len(e.requests.contexts.byDone))
	}
	for i := range requests {
		e.requests.retire(requests[i*7%len(requests)]) // each once, from all over the list
	}
	if e.requests.list != (requestList{}) || len(e.requests.contexts.byDone) != 0 {
		t.Errorf("%+v is left, with %d watches", e.requests.list, len(e.requests.contexts.byDone))
	}
}

func TestASleepVisitsOnlyTheRequestsThatAreNew(t *testing.T) {
	e, requests := undriven(t, 1000, nil)
	(*work)(e).Stalled(time.Now())
	for op := range e.underWay {
		if op.began == 0 {
			t.Fatalf("message %d has no beginning", op.seq)
		}
	}
	visited := &requests[0].operations[0]
	visited.began = 0
	(*work)(e).Stalled(time.Now())
	if visited.began != 0 {
		t.Error("the second sleep visited a request again")
	}
}

// onePart is a program that is always ready for its part.
type onePart struct{ Program }

func (onePart) Next() Turn { return Turn{Part: &Op{}} }

func TestADeviceMessageIsNotPolledWhileItWaitsForItsPeer(t *testing.T) {
	e, requests := undriven(t, 1000, onePart{})
	if !e.messages.advanceHeld() || len(e.messages.held) != 0 {
		t.Fatalf("%d messages are held while their parts run", len(e.messages.held))
	}
	op := &requests[7].operations[0]
	op.Completed()
	if len(e.messages.held) != 1 || e.messages.held[0] != op {
		t.Errorf("after one part has ended, %d messages are held", len(e.messages.held))
	}
}

func TestARecycledRequestStartsWithCleanOperationsThatItDidNotAllocate(t *testing.T) {
	ops := make([]operation.Checked, 100)
	allocations := testing.AllocsPerRun(100, func() {
		r := NewRecycledRequest(ops)
		if last := &r.operations[len(ops)-1]; last.done || last.seq != 0 {
			t.Fatal("an operation has kept the state of an earlier one")
		}
		r.operations[len(ops)-1].done, r.operations[len(ops)-1].seq = true, 1
		r.end()
	})
	if allocations > 2 && !need.Race {
		t.Errorf("a request took %v allocations, and needs only itself and its channel", allocations)
	}
}
