package exec

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// A kernel on the fast path needs nothing from the engine, and making a request takes longer than launching the kernel does.
// So a caller that wants no request may only launch. The collectives that have been launched go to the engine together, as
// one request, a moment later or before anything else does.

// reportDelay is that moment. It delays only the notice of a mismatch, and what the flight recorder shows.
const reportDelay = time.Millisecond

// launched holds the collectives that have been launched, and that the engine has not been given.
type launched struct {
	count atomic.Int32 // until the engine has them

	// mu guards launches and timer. It is never held during a launch, which blocks for as long as a failure holds a full stream.
	mu       sync.Mutex
	launches []launch
	timer    *time.Timer

	reportMu sync.Mutex          // held during a report, which then does not delay the launches; it guards the rest
	spare    []launch            // the list that the last report emptied
	checked  []operation.Checked // room for the operations of a report
	latest   *engine.Request     // the last that a report has started
}

type launch struct {
	plan  *cachedPlan
	queue gpu.Queue
}

// Launch queues a collective whose buffers have been located, if it can take the fast path, and reports whether it could.
// The collective has no deadline. If it fails, so does the communicator, and its stream is held.
func (x *Executor) Launch(op *operation.Checked, stream gpu.Stream) bool {
	queue := gpu.QueueOf(stream)
	// A replay that is not on the fast path would have to wait for the report.
	if !x.inLockstep.Load() || x.HasGraphs() || !x.hasRoom(queue, 1) || op.Kind.Vector() {
		return false
	}
	op.Direct = true
	plan := x.fastPlan(op)
	if plan == nil {
		return false
	}
	if capture, err := x.device.Inspect(stream); err != nil || capture != 0 {
		return false
	}
	x.device.BeginPeerWait()
	defer x.device.EndPeerWait()
	x.submitMu.Lock()
	defer x.submitMu.Unlock()
	if x.sequence.Load() == nil || x.checkUsable() != nil || !x.noteLaunch(launch{plan, queue}) {
		return false
	}
	if err := x.launchInLockstep(plan, op, stream, 0, 0); err != nil {
		x.config.Fail(x.gpuFailure(err))
	}
	return true
}

// noteLaunch adds a collective to those that are to be reported, or reports false if it would have to wait.
func (x *Executor) noteLaunch(made launch) bool {
	l := &x.launched
	l.mu.Lock()
	defer l.mu.Unlock()
	first := len(l.launches) == 0 // their batch will give back what the first takes
	if first && !x.mode.tryAcquire(streamOrdered) {
		return false
	}
	l.launches = append(l.launches, made)
	l.count.Add(1)
	x.addEntries(made.queue, lockstepEntries) // which its batch will give back
	if first {
		x.device.NotePeerWait()
		if l.timer == nil {
			l.timer = time.AfterFunc(reportDelay, x.Report)
		}
		l.timer.Reset(reportDelay)
	}
	return true
}

// Report gives the engine the collectives that have been launched. It must be called before the engine is given anything else.
func (x *Executor) Report() {
	l := &x.launched
	if l.count.Load() == 0 {
		return
	}
	l.reportMu.Lock()
	defer l.reportMu.Unlock()
	l.mu.Lock()
	launches := l.launches
	l.launches = l.spare
	l.mu.Unlock()
	l.spare = launches[:0]
	if len(launches) == 0 {
		return
	}
	b := spareBatches.Get().(*batch)
	b.executor, b.mode = x, streamOrdered
	b.refs.Store(1)
	l.checked = l.checked[:0]
	for _, made := range launches {
		var checked operation.Checked
		checked.Call, checked.Bytes = made.plan.call, largerBufferBytes(&made.plan.call, x.size())
		l.checked = append(l.checked, checked)
		b.ops = append(b.ops, deviceOp{plan: made.plan, queue: made.queue})
	}
	l.latest = engine.NewRecycledRequest(l.checked) // garbage leads to collections, which stall the launches
	b.govern(l.latest)
	x.config.Start(context.Background(), l.latest, 0)
	l.count.Add(-int32(len(launches)))
	clear(launches)
}

// Launched returns a request that ends when all the collectives that have been launched have, or nil if there were none.
func (x *Executor) Launched() *engine.Request {
	x.Report()
	x.launched.reportMu.Lock()
	defer x.launched.reportMu.Unlock()
	return x.launched.latest
}
