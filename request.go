package tutti

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// Request is the operations of one call of [Comm.Start]. It is safe for concurrent use.
type Request struct {
	comm    *Comm
	ctx     context.Context
	inner   *engine.Request
	invalid error
}

// Done is closed when the operations have ended, and their buffers are free.
func (r *Request) Done() <-chan struct{} { return r.inner.Done() }

// Wait returns the operations' result, as often as it is called. If ctx ends
// first it returns a [*WaitError] and the operations go on.
func (r *Request) Wait(ctx context.Context) error {
	if ctx == nil {
		return invalid("Wait", errNilContext)
	}
	select {
	case <-r.Done():
	case <-ctx.Done():
		if err := r.gaveUp(ctx); err != nil {
			return err
		}
	}
	if r.invalid != nil {
		return r.invalid
	}
	return r.comm.result(&r.inner.Outcome)
}

// gaveUp returns the error of a wait whose context ended, or nil if the operations did too.
func (r *Request) gaveUp(ctx context.Context) error {
	// Short, since a caller may be polling, and nothing has failed.
	const rollCallLimit = 100 * time.Millisecond
	if r.ctx != nil && r.ctx.Err() != nil {
		<-r.Done() // they are about to end, and with the same context the caller expects that
	}
	if operation.Ended(r.Done()) {
		return nil
	}
	seq, absent := r.comm.engine.Awaited(r.inner)
	if seq > 0 && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		absent = append(absent, r.comm.node.monitor.Stragglers(seq, rollCallLimit)...)
	}
	if operation.Ended(r.Done()) {
		return nil
	}
	slices.Sort(absent)
	absent = slices.Compact(absent)
	from := r.comm.node.viewpoint()
	from.op = "Wait"
	return from.local(&WaitError{Absent: absent, Err: ctx.Err()}, absent...)
}
