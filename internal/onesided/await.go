package onesided

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// A caller that sleeps is woken on the progress thread's CPU, and the two then trade places. That adds a fifth to the time
// of a lone pull between GPUs. So the caller of such a pull yields its CPU instead, if the last wait for one was short.

// shortWait is the longest wait that counts as short. A GPU copies about a gigabyte in it.
const shortWait = time.Millisecond

var (
	lastWaitWasShort atomic.Bool
	yielding         sync.Mutex // held by the one caller that yields, so that callers never keep the progress threads from running
)

// await returns once the request or ctx has ended.
func (r *Request) await(ctx context.Context) {
	if r.mayEndSoon && !operation.Ended(r.done) {
		began := time.Now()
		defer func() { lastWaitWasShort.Store(time.Since(began) < shortWait) }()
		r.yield(ctx, began.Add(shortWait))
	}
	select {
	case <-r.done:
	case <-ctx.Done():
	}
}

func (r *Request) yield(ctx context.Context, until time.Time) {
	if !lastWaitWasShort.Load() || runtime.GOMAXPROCS(0) <= 2 || !yielding.TryLock() {
		return
	}
	defer yielding.Unlock()
	for !operation.Ended(r.done) && ctx.Err() == nil && time.Now().Before(until) {
		sys.Yield()
	}
}
