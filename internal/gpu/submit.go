package gpu

import (
	"context"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// Queueing is how a call is to be queued.
type Queueing struct {
	Stream  Stream
	Others  []Stream  // in whose order it is too
	Factors []Pointer // for each operation, or none: where the factor of its ScaledSum is when it begins, or 0
	// Reports says that the caller's own call returns the error of operations that could not be queued. Their streams are then not held.
	Reports bool
}

// Prepare gives a request's operations programs that the engine's driver pumps. An error is a bad argument.
func (m *Member) Prepare(ctx context.Context, request *engine.Request, buffers []Buffers) error {
	operands, err := m.locateAll(request, buffers)
	if err != nil {
		return err
	}
	// With no stream's order to keep, receives need not wait for collectives.
	var receives, rest []operand
	for _, o := range operands {
		if o.Kind == operation.Recv {
			receives = append(receives, o)
		} else {
			rest = append(rest, o)
		}
	}
	var batches []*batch
	for _, part := range [...][]operand{rest, receives} {
		if b, _ := m.newBatch(ctx, m.device.forCollectives, false, part); b != nil {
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

// Enqueue is Prepare for a caller's stream. Unless it fails it calls start, which must hand the request to the engine.
// If the operations cannot be queued, as for lack of memory, the communicator fails and the request has ended on return.
func (m *Member) Enqueue(ctx context.Context, q *Queueing, request *engine.Request, buffers []Buffers, start func()) error {
	streams := append([]Stream{q.Stream}, q.Others...)
	for _, stream := range streams {
		if err := m.device.driver.Accepts(stream); err != nil && m.device.inspect() == nil {
			return err
		}
	}
	operands, err := m.locateAll(request, buffers)
	if err != nil {
		return err
	}
	for i, at := range q.Factors {
		operands[i].factorAt = at
	}
	b, err := m.newBatch(ctx, q.Stream, true, operands)
	m.queueing.Lock()
	defer m.queueing.Unlock()
	if b != nil {
		request.OnEnd = b.end
	}
	start() // first, since a full stream takes more only as the operations move on
	if b != nil {
		err = b.queue(q.Others)
	}
	if err == nil {
		return nil
	}
	if ctx.Err() == nil && m.Failure() == nil && !m.isClosed() {
		m.Fail(m.notice(err))
	}
	<-request.Done()
	if !q.Reports {
		m.holdUnqueued(streams)
	}
	return nil
}

// queue submits the script, in the order of some other streams too.
func (b *batch) queue(others []Stream) error {
	defer b.leave()
	driver := b.device.driver
	for _, other := range others {
		if err := driver.Order(other, b.stream); err != nil {
			return err
		}
	}
	if err := b.submit(len(b.commands)); err != nil {
		return err
	}
	for _, other := range others {
		if err := driver.Order(b.stream, other); err != nil {
			return err
		}
	}
	return nil
}
