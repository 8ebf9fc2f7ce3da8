package exec

import (
	"context"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// Prepare gives a request's operations host-driven programs, which run as soon as the caller hands the request to the engine.
// It returns an error only for a bad argument. Any other error fails the operations when they run.
func (x *Executor) Prepare(ctx context.Context, request *engine.Request, buffers []Buffers) error {
	ops, err := x.locateAll(request, buffers)
	if err != nil {
		return err
	}
	// There is no stream order to keep, so the receives get a batch of their own and need not wait for the collectives.
	var receives, others []deviceOp
	for _, op := range ops {
		if op.Kind == operation.Recv {
			receives = append(receives, op)
		} else {
			others = append(others, op)
		}
	}
	var batches []*batch
	for _, group := range [...][]deviceOp{others, receives} {
		if b, _ := x.newBatch(ctx, x.device.SharedStream(), hostDriven, group); b != nil {
			batches = append(batches, b)
		}
	}
	request.OnEnd = func(succeeded bool) {
		for _, b := range batches {
			b.end(succeeded)
		}
	}
	return nil
}

// Enqueue gives a request's operations their programs, and queues their commands on a caller's stream. It returns an
// error only for a bad argument. Otherwise it calls start, which must hand the request to the engine.
//
// If the operations cannot be queued, as for lack of memory, the communicator fails and the request has ended on return.
func (x *Executor) Enqueue(ctx context.Context, q *gpu.Queueing, request *engine.Request, buffers []Buffers, start func()) error {
	streams := append([]gpu.Stream{q.Stream}, q.Others...)
	for _, stream := range streams {
		if err := x.device.Accepts(stream); x.isCallersFault(err) {
			return err
		}
	}
	ops, err := x.locateAll(request, buffers)
	if err != nil {
		return err
	}
	for i, at := range q.Factors {
		ops[i].factorAt = at
	}
	b, err := x.newBatch(ctx, q.Stream, streamOrdered, ops)
	x.submitMu.Lock()
	defer x.submitMu.Unlock()
	if b != nil {
		request.OnEnd = b.end
	}
	start() // before the submit, because a full stream takes more commands only as the engine moves the operations on
	if b != nil {
		err = b.submit(q.Others)
	}
	if err == nil {
		return nil
	}
	if ctx.Err() == nil && x.config.Failure() == nil && !x.isClosed() {
		x.config.Fail(x.gpuFailure(err))
	}
	<-request.Done()
	if !q.Reports {
		x.holdUnqueued(streams)
	}
	return nil
}

// isCallersFault reports whether the driver has refused an argument because it is bad. A broken GPU refuses good ones too,
// and that must fail the communicator, so that the peers learn of it.
func (x *Executor) isCallersFault(err error) bool { return err != nil && x.device.Check() == nil }

// submit queues a stream-ordered batch. Its commands run after the earlier work of the other streams, and before their later work.
func (b *batch) submit(others []gpu.Stream) error {
	defer b.unref()
	device, stream := b.executor.device, b.list.Stream()
	for _, other := range others {
		if err := device.Order(other, stream); err != nil {
			return err
		}
	}
	if err := b.list.Submit(); err != nil {
		return err
	}
	for _, other := range others {
		if err := device.Order(stream, other); err != nil {
			return err
		}
	}
	return nil
}
