package engine

import (
	"context"
	"time"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/recorder"
)

// UntilDone is the wait of a blocking call.
const UntilDone time.Duration = -1

// Options says how Submit runs operations.
type Options struct {
	// Wait is how long the caller makes progress on the operations itself, before it leaves them to the background.
	// With 0, a fast path looks for each peer just once.
	Wait time.Duration

	// NewContext, if it is set, is called if and only if the operations need a request. It returns the request's context,
	// and Submit's own then governs only the fast paths. So a caller need make nothing for an operation that they finish.
	NewContext func() context.Context
}

// Submit runs operations on host memory. It tries the fast paths, and makes a request of whatever they leave,
// since for a small operation a request costs more than the operation does. It does not keep ops.
//
// A blocking call returns no request, and returns an outcome unless it has succeeded. Any other call returns no
// outcome, and returns a request unless a fast path has finished it.
func (e *Engine) Submit(ctx context.Context, ops []operation.Checked, options Options) (*Request, *Outcome) {
	if !e.thread.TryAcquire() {
		ctx, r := e.requestFor(ctx, ops, options)
		e.handOver(ctx, r, options.Wait)
		return e.result(r)
	}
	return e.submitLocked(ctx, ops, options)
}

// submitLocked is Submit for a caller that holds the progress lock, which it releases.
func (e *Engine) submitLocked(ctx context.Context, ops []operation.Checked, options Options) (*Request, *Outcome) {
	var late bool // a collective has begun on the fast path, and has not finished
	var began recorder.Timestamp
	if n := len(ops); (n == 1 || n == 2) && e.undisturbed() && ctx.Err() == nil {
		waits, finished := options.Wait != 0, false
		if ops[0].Kind.PointToPoint() {
			ops = e.messages.runCheckedFast(ops, waits)
			finished = len(ops) == 0
		} else if cached := e.collectives.fastPlan(ops, waits); cached != nil {
			began, finished = e.collectives.runFast(cached, ops[0].Out, ops[0].In, ops[0].Bytes, waits)
			late = true
		}
		if finished {
			e.thread.Release(true)
			return nil, nil
		}
	}

	ctx, r := e.requestFor(ctx, ops, options)
	switch {
	case late:
		e.resume(ctx, r, began, options.Wait)
	case options.Wait != 0:
		e.runHere(ctx, r, options.Wait)
	default:
		e.release()
		e.handOver(ctx, r, 0)
	}
	return e.result(r)
}

// undisturbed reports whether a fast path may run: nothing could come before its operations, and nothing has gone wrong.
func (e *Engine) undisturbed() bool {
	return e.requests.idle() && e.replayer == nil && !e.thread.HasCommands() &&
		e.Failure() == nil && !e.health.halted() && !e.closing.begun()
}

// requestFor returns the request of a call of Submit, and its context.
func (e *Engine) requestFor(ctx context.Context, ops []operation.Checked, options Options) (context.Context, *Request) {
	if options.NewContext != nil {
		ctx = options.NewContext()
	}
	if options.Wait == UntilDone {
		return ctx, e.reuseRequest(ops)
	}
	return ctx, NewRequest(ops)
}

// result returns what Submit does for a request from requestFor.
func (e *Engine) result(r *Request) (*Request, *Outcome) {
	if r.reusable {
		return nil, e.recycle(r)
	}
	return r, nil
}

// Start runs a request, and makes progress on it for up to wait. It is for a caller that must have the
// request before it runs, to give it an OnEnd or to give its operations programs.
func (e *Engine) Start(ctx context.Context, r *Request, wait time.Duration) {
	if wait != 0 && e.thread.TryAcquire() {
		e.runHere(ctx, r, wait)
	} else {
		e.handOver(ctx, r, wait)
	}
}

// lingerTime is how long the progress thread stays once it has no work left, after a request on a stream. A program that
// queues one such request mostly queues the next at once, and waking a thread would double the time that its call takes.
const lingerTime = 100 * time.Microsecond

// StartOnStream is Start for a request that a stream orders, and for which its caller therefore does not wait.
func (e *Engine) StartOnStream(ctx context.Context, r *Request) {
	r.onStream, r.queuedInTime = true, ctx.Err() == nil
	e.handOver(ctx, r, 0)
}

// lingers reports whether the progress thread, which has no work, should stay for more.
func (e *Engine) lingers() bool {
	switch {
	case !e.expectsMore:
	case e.lingersUntil.IsZero():
		e.lingersUntil = e.clock.Now().Add(lingerTime)
	default:
		e.expectsMore = e.clock.Now().Before(e.lingersUntil)
	}
	return e.expectsMore
}

// runHere admits a request and makes progress on it. The caller holds the progress lock, which runHere releases.
func (e *Engine) runHere(ctx context.Context, r *Request, wait time.Duration) {
	r.ctx = ctx
	e.thread.RunCommands() // what this goroutine has submitted earlier goes first
	if e.closing.begun() {
		r.refuse()
	} else {
		e.admit(r)
	}
	e.driveFor(r, wait)
	e.release()
}

// resume is runHere for a collective that has begun on the fast path.
func (e *Engine) resume(ctx context.Context, r *Request, began recorder.Timestamp, wait time.Duration) {
	r.ctx = ctx
	e.enter(r)
	e.collectives.resume(&r.operations[0], began)
	e.driveFor(r, wait)
	e.release()
}

// handOver leaves a request to whichever goroutine is the progress thread. Only a blocking call then waits.
func (e *Engine) handOver(ctx context.Context, r *Request, wait time.Duration) {
	blocks := wait == UntilDone
	r.ctx = ctx
	r.engine = e
	r.callerBlocked = blocks
	if !e.thread.Submit((*admission)(r)) {
		r.engine = nil
		r.refuse()
	}
	if blocks {
		<-r.done
	}
}

// admission is a request as a command. The conversion allocates nothing, as a closure would.
type admission Request

// Run implements progress.Command.
func (a *admission) Run() {
	e := a.engine
	a.engine = nil
	e.expectsMore, e.lingersUntil = a.onStream, time.Time{}
	e.admit((*Request)(a))
}

// admit gives each operation of a request its place in the order.
func (e *Engine) admit(r *Request) {
	e.enter(r)
	switch err := r.ctx.Err(); {
	case err != nil && r.left > 0 && !r.queuedInTime:
		e.fail(e.health.contextEnded(err))
	case e.Failure() != nil:
		e.abandon()
	case r.left == 0:
		e.requests.retire(r)
	default:
		operations := r.operations // the last one to start may end the request
		for i := range operations {
			if op := &operations[i]; op.Kind.PointToPoint() {
				e.messages.add(op)
			} else {
				e.collectives.add(op)
			}
		}
	}
}

// enter counts a request as in progress.
func (e *Engine) enter(r *Request) {
	e.sweeper.Use()
	e.requests.add(r)
}

// driveFor makes progress until a request has ended, for up to wait.
func (e *Engine) driveFor(r *Request, wait time.Duration) {
	switch {
	case r.ended:
	case wait == UntilDone:
		e.thread.Drive(func() bool { return r.ended })
	case wait > 0:
		over := false
		timer := e.clock.AfterFunc(wait, func() { e.post(func() { over = true }) })
		e.thread.Drive(func() bool { return r.ended || over })
		timer.Stop()
	}
}

func (e *Engine) release() { e.thread.Release(e.idle()) }
