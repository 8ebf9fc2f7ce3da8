package engine

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/progress"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
)

// muteMonitor passes no failure on, as if the notice were slow.
type muteMonitor struct{}

func (muteMonitor) Broadcast(*failure.Notice)      {}
func (muteMonitor) CheckMismatch() *failure.Notice { return nil }
func (muteMonitor) Stragglers(uint64) []int        { return nil }

// pausedReader holds a rank between the offers and its first read, until it is resumed.
type pausedReader struct {
	transport.Offers
	paused  chan struct{}
	resumed atomic.Bool
}

func (r *pausedReader) Settle() (*transport.Mapped, int) {
	all, awaited := r.Offers.Settle()
	if all == nil || r.resumed.Load() {
		return all, awaited
	}
	select {
	case r.paused <- struct{}{}:
	default:
	}
	return nil, 0
}

func shareableView(t *testing.T, size int) memory.View {
	bytes, err := memory.Alloc(size)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { memory.Free(unsafe.Pointer(&bytes[0])) })
	return memory.View{Data: unsafe.Pointer(&bytes[0]), Length: size, Type: elem.Uint8}
}

// zeroCopyPair is two engines that have each started a collective on shareable memory. Its root is rank 0.
type zeroCopyPair struct {
	engines  [2]*Engine
	requests [2]*Request
	sources  [2]memory.View
}

// startPair runs rank 0 under ctx, and rank 1 through the offers that wrap returns.
func startPair(ctx context.Context, t *testing.T, kind operation.Kind, size int, wrap func(transport.Offers) transport.Offers) (p zeroCopyPair) {
	shared := make([]byte, shm.Size(2))
	for rank := range p.engines {
		segment := shm.View(shared, 2, rank, nil)
		var offers transport.Offers = segment.Offers(func(err error) { t.Error(err) })
		if rank == 1 {
			offers, ctx = wrap(offers), t.Context()
		}
		p.engines[rank] = New(Config{
			Rank: rank, Size: 2, Host: []int{0, 1}, History: new(operation.History), Monitor: muteMonitor{},
			Planner: algo.NewPlanner(topo.New([]int{0, 0}, 1), rank, algo.Tuning{}), Connect: func([]int) {},
			Staging: segment.Staging(), Offers: offers, Doorbell: segment.Doorbell(), System: progress.OS{}, CloseLimit: time.Minute,
		})
		p.sources[rank] = shareableView(t, size)
		op := operation.Op{Kind: kind, Src: p.sources[rank], Dst: shareableView(t, size), Reduction: operation.Reduction(reduce.Sum)}
		checked := make([]operation.Checked, 1)
		if err := op.Check(rank, 2, &checked[0]); err != nil {
			t.Fatal(err)
		}
		p.requests[rank], _ = p.engines[rank].Submit(ctx, checked, Options{})
	}
	return p
}

// Rank 0 gives up and reuses its buffer while rank 1 is paused. Rank 1 then reads the new bytes before it hears of the failure.
func TestAReadAfterTheOwnerHasGivenUpFails(t *testing.T) {
	const size = 64 << 10
	for _, kind := range []operation.Kind{operation.Broadcast, operation.AllReduce} {
		t.Run(kind.String(), func(t *testing.T) {
			t.Parallel()
			reader := &pausedReader{paused: make(chan struct{}, 1)}
			ctx, cancel := context.WithCancel(t.Context())
			p := startPair(ctx, t, kind, size, func(offers transport.Offers) transport.Offers {
				reader.Offers = offers
				return reader
			})
			defer p.engines[0].Close()
			defer p.engines[1].Close()

			<-reader.paused
			cancel()
			<-p.requests[0].Done()
			copy(p.sources[0].Bytes(), slices.Repeat([]byte{9}, size))
			reader.resumed.Store(true)
			p.engines[1].Wake(1)
			<-p.requests[1].Done()
			if failed := p.requests[0].Outcome.Failure; failed == nil || failed.Cause != failure.Cancelled {
				t.Errorf("the owner's call ended with %+v", failed)
			}
			if failed := p.requests[1].Outcome.Failure; failed == nil || failed.Rank != 0 {
				t.Errorf("the reader's call ended with %+v", failed)
			}
		})
	}
}

// slowReader takes a while over each chunk.
type slowReader struct{ transport.Offers }

func (r slowReader) CountChunk() {
	time.Sleep(closeGrace / 20)
	r.Offers.CountChunk()
}

func TestCloseWaitsForAPeerThatIsStillReading(t *testing.T) {
	const size = 20 << 20 // in enough chunks to take twice the grace
	p := startPair(t.Context(), t, operation.Broadcast, size, func(offers transport.Offers) transport.Offers { return slowReader{offers} })
	defer p.engines[1].Close()
	p.engines[0].Close()
	if failed := p.requests[0].Outcome.Failure; failed != nil {
		t.Errorf("Close has cut the call short: %+v", failed)
	}
}
