package engine

import (
	"context"
	"testing"
	"time"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
)

func TestAnIndexHasShortChainsAndKeepsTheOrderOfEachKey(t *testing.T) {
	const keys = 30_000
	for _, stride := range []uint64{1, 1 << 16, 1 << 40} {
		var x index
		all := make([]transfer, 2*keys)
		for i := range all {
			x.put(uint64(i%keys)*stride, &all[i])
		}
		searched := 0 // if every transfer were looked for at the end of its chain
		for _, chain := range append(x.buckets, x.few) {
			length := 0
			for t := chain.head; t != nil; t = t.next {
				length++
			}
			searched += length * length
		}
		if searched > 5*len(all) {
			t.Errorf("with tags %d apart, finding %d transfers takes %d steps", stride, len(all), searched)
		}
		for i := keys - 1; i >= 0; i-- {
			key := uint64(i) * stride
			if x.take(key) != &all[i] || x.take(key) != &all[keys+i] || x.take(key) != nil {
				t.Fatalf("the transfers of key %d did not come back in order", key)
			}
		}
		refill := func() {
			for i := range all {
				x.put(uint64(i), &all[i])
			}
			for i := range all {
				x.take(uint64(i))
			}
		}
		if allocations := testing.AllocsPerRun(1, refill); allocations > 0 || x.count != 0 {
			t.Errorf("using it again made %v allocations, and left %d transfers", allocations, x.count)
		}
	}
}

// undriven returns an engine whose driver is the test, with some receives that nothing will match.
func undriven(ctx context.Context, receives int, program Program) (*Engine, []*Request) {
	e := &Engine{Config: Config{Size: 2}, peers: make([]*peer, 2), watches: make(map[<-chan struct{}]*contextWatch)}
	e.mailbox.sealed = true // so that the end of ctx rings no bell
	requests := make([]*Request, receives)
	for tag := range requests {
		r := NewRequest()
		recv := r.Add()
		recv.Kind, recv.Peer, recv.Tag, recv.Program = operation.Recv, 1, tag, program
		r.ctx, requests[tag] = ctx, r
		e.admit(r)
	}
	return e, requests
}

func TestRequestsShareTheWatchOfTheirContextAndTheLastEndsIt(t *testing.T) {
	e, requests := undriven(t.Context(), 4*mostPolled, nil)
	e.review(time.Time{})
	if e.requests.polled != mostPolled || e.firstToPoll() != requests[3*mostPolled] || len(e.watches) != 1 {
		t.Errorf("%d requests are polled, with %d watches", e.requests.polled, len(e.watches))
	}
	for i := range requests {
		e.retire(requests[i*7%len(requests)]) // each once, from all over the list
	}
	if e.requests != (backlog{}) || len(e.watches) != 0 {
		t.Errorf("%+v is left, with %d watches", e.requests, len(e.watches))
	}
}

func TestASleepVisitsOnlyTheRequestsThatAreNew(t *testing.T) {
	e, requests := undriven(t.Context(), 1000, nil)
	e.timeWaiters(time.Now())
	for op := range e.underWay {
		if op.began == 0 {
			t.Fatalf("message %d has no beginning", op.seq)
		}
	}
	visited := &requests[0].operations[0]
	visited.began = 0
	e.timeWaiters(time.Now())
	if visited.began != 0 {
		t.Error("the second sleep visited a request again")
	}
}

// onePart is a program that is always ready for its part.
type onePart struct{ Program }

func (onePart) Next() Turn { return Turn{Part: &Op{}} }

func TestADeviceMessageIsNotPolledWhileItWaitsForItsPeer(t *testing.T) {
	e, requests := undriven(t.Context(), 1000, onePart{})
	if !e.advanceHeld() || len(e.held) != 0 {
		t.Fatalf("%d messages are held while their parts run", len(e.held))
	}
	op := &requests[7].operations[0]
	e.finish(op)
	if len(e.held) != 1 || e.held[0] != op {
		t.Errorf("after one part has ended, %d messages are held", len(e.held))
	}
}

func TestWhatRidesInAnOfferFitsTheSmallestRing(t *testing.T) {
	if room := shm.MaxCopied(topo.MaxRanks); room < mostInOffer {
		t.Errorf("a frame has room for %d bytes, and an offer may carry %d", room, mostInOffer)
	}
}
