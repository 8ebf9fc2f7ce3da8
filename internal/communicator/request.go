package communicator

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// Request is the operations of one call of Submit. It is safe for concurrent use, since no field changes once Submit
// has returned. tutti.Request is defined by this type, so it must have no exported or embedded field.
type Request struct {
	comm   *Communicator
	ctx    context.Context     // governs the operations
	cancel *context.CancelFunc // nil unless ctx is the request's own; a pointer keeps tutti.Request comparable
	inner  *engine.Request     // nil if the request was made by AsRequest
	err    error               // the result, if inner is nil
}

// AsRequest turns what Submit returns into a request, for a caller that wants one even if the result is known.
func AsRequest(r *Request, err error) *Request {
	if r != nil {
		return r
	}
	return &Request{err: err}
}

// newCancellableRequest returns a request with a context of its own, which has a deadline unless timeout is 0.
func (c *Communicator) newCancellableRequest(timeout time.Duration) *Request {
	ctx, cancel := Cancellable(timeout)
	return &Request{comm: c, ctx: ctx, cancel: &cancel}
}

// Cancellable returns a new context that ends when it is cancelled, or after a timeout unless that is 0.
func Cancellable(timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout == 0 {
		return context.WithCancel(context.Background())
	}
	return context.WithTimeout(context.Background(), timeout)
}

// Cancel ends the context of a request that has its own, and otherwise does nothing. If the operations
// are still in progress that fails the communicator. Once they have ended it only frees the context.
func (r *Request) Cancel() {
	if r.cancel != nil {
		(*r.cancel)()
	}
}

var alreadyDone = func() <-chan struct{} {
	done := make(chan struct{})
	close(done)
	return done
}()

// Done is closed when the operations have ended, and their buffers are free.
func (r *Request) Done() <-chan struct{} {
	if r.inner == nil {
		return alreadyDone
	}
	return r.inner.Done()
}

// Wait returns the operations' result. If ctx ends first it returns a *failure.WaitError, and the operations go on.
func (r *Request) Wait(ctx context.Context) error {
	switch {
	case ctx == nil:
		return failure.Invalid("Wait", errNilContext)
	case r.inner == nil:
		return r.err
	}
	select {
	case <-r.Done():
	case <-ctx.Done():
		if err := r.waitError(ctx); err != nil {
			return err
		}
	}
	return r.comm.result(&r.inner.Outcome)
}

// waitError returns the error of a wait whose context has ended, or nil if the operations have too.
func (r *Request) waitError(ctx context.Context) error {
	// The straggler query is short, since the caller may be polling and nothing has failed.
	const queryLimit = 100 * time.Millisecond
	if r.ctx.Err() != nil {
		<-r.Done() // the operations are about to end, and a caller who gave both calls one context expects their error
	}
	if operation.Ended(r.Done()) {
		return nil
	}
	seq, absent := r.comm.engine.Awaited(r.inner)
	if seq > 0 && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		absent = append(absent, r.comm.monitor.Stragglers(seq, queryLimit)...)
	}
	if operation.Ended(r.Done()) {
		return nil
	}
	slices.Sort(absent)
	absent = slices.Compact(absent)
	return r.comm.errorContext("Wait").local(&failure.WaitError{Absent: absent, Err: ctx.Err()}, absent...)
}

// result turns the outcome of a request into the caller's error.
func (c *Communicator) result(outcome *engine.Outcome) error {
	switch {
	case outcome.Refused:
		return c.closedError()
	case outcome.Failure == nil:
		return nil
	}
	c.noteReported()
	from := c.errorContext("").during(outcome.During)
	notice := *outcome.Failure
	// When all ranks have one deadline, which of them gave up first is of no interest, so each reports its own wait.
	gaveUp := notice.Cause == failure.Cancelled || notice.Cause == failure.TimedOut
	if gaveUp && outcome.Ended != nil {
		if !outcome.Collective {
			notice.Absent = nil
		}
		if !outcome.Collective || notice.FromCollective || notice.Rank == c.rank {
			from.ended = outcome.Ended
			notice.Absent = slices.Compact(slices.Sorted(slices.Values(slices.Concat(notice.Absent, outcome.Peers))))
		}
	}
	return from.explain(&notice)
}
