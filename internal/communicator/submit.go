package communicator

import (
	"context"
	"errors"
	"time"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// UntilDone is the [SubmitOptions.Wait] of a blocking call.
const UntilDone time.Duration = -1

// SubmitOptions says how operations are to run. With the zero value they run in the background, under the caller's context.
type SubmitOptions struct {
	// Wait is how long the caller makes progress on the operations itself before it leaves them to the background.
	// That spares a caller who is about to wait two hand-offs between goroutines.
	// With UntilDone, Submit returns no request, and of the other options only AllowOverlap counts.
	Wait time.Duration

	// AllowOverlap lets messages share buffers with what is written, as NCCL's may.
	AllowOverlap bool

	// OwnContext runs the operations under a context of their own, in place of the caller's. That context ends with
	// [Request.Cancel], or after Timeout unless that is 0. It is not made for an operation that a fast path finishes.
	OwnContext bool
	Timeout    time.Duration

	// OnEnd, if it is set, is called just before operations on host memory end. It must not block.
	OnEnd func(succeeded bool)

	// Queueing, if it is set, puts the operations in the order of a CUDA stream. Wait then does not count.
	Queueing *gpu.Queueing
}

// Submit runs operations. It is the one entry for Go, C and Python.
//
// It returns either a request, whose Wait gives the result, or no request and the result itself. There is no request
// if the call is blocking, if a fast path has finished it, or if an argument is bad, in which case nothing has run.
// Submit does not keep ops, and it allocates nothing for a blocking call on host memory or for a fast path that succeeds.
func (c *Communicator) Submit(ctx context.Context, ops []operation.Op, options SubmitOptions) (*Request, error) {
	switch {
	case ctx == nil:
		return nil, failure.Invalid("Do or Start", errNilContext)
	case options.Wait == UntilDone:
		return nil, c.run(ctx, ops, options.AllowOverlap)
	case !options.OwnContext:
		return c.start(&Request{comm: c, ctx: ctx}, ops, &options)
	}
	if len(ops) == 1 && options.Queueing == nil && options.OnEnd == nil {
		if ran, late := c.startFast(ops, options.Wait, options.Timeout); ran {
			return late, nil
		}
	}
	return c.start(c.newCancellableRequest(options.Timeout), ops, &options)
}

// run is Submit for a blocking call.
func (c *Communicator) run(ctx context.Context, ops []operation.Op, allowOverlap bool) error {
	if n := len(ops); (n == 1 || n == 2) && ops[0].Kind.PointToPoint() {
		ops = c.pass(ctx, ops, true)
		if ops == nil {
			return nil
		}
	} else if n == 1 {
		op := &ops[0]
		if count, may := mayExchange(op, c.size); may {
			made := exchanged(op, count)
			switch ran, outcome := c.engine.Exchange(ctx, &made, op.Dst.Data, op.Src.Data); {
			case outcome != nil:
				return c.result(outcome)
			case ran:
				return nil
			}
		}
	}
	request := c.engine.Borrow()
	err := c.fill(request, ops, allowOverlap)
	if err == nil && onDevice(ops) {
		err = c.prepareForGPU(ctx, request, ops)
	}
	if err == nil {
		c.engine.Do(ctx, request)
		err = c.result(&request.Outcome)
	}
	c.engine.Return(request)
	return err
}

// start checks operations and hands them to the engine as r, which has its context.
func (c *Communicator) start(r *Request, ops []operation.Op, options *SubmitOptions) (*Request, error) {
	r.inner = engine.NewRequest()
	err := c.fill(r.inner, ops, options.AllowOverlap)
	if err == nil {
		r.inner.Detach()
		r.inner.OnEnd = options.OnEnd
		err = c.dispatch(r.ctx, r.inner, ops, options)
	}
	if err != nil {
		r.Cancel()
		return nil, err
	}
	return r, nil
}

// dispatch hands a filled request to the engine, or queues it on a stream.
func (c *Communicator) dispatch(ctx context.Context, request *engine.Request, ops []operation.Op, options *SubmitOptions) error {
	if options.Queueing != nil {
		return c.enqueue(ctx, request, ops, options.Queueing)
	}
	if onDevice(ops) {
		if err := c.prepareForGPU(ctx, request, ops); err != nil {
			return err
		}
	}
	if options.Wait > 0 {
		c.engine.Attend(ctx, request, options.Wait)
	} else {
		c.engine.Start(ctx, request)
	}
	return nil
}

// Check returns the error with which Submit would refuse operations for their arguments, and runs nothing.
func (c *Communicator) Check(ops []operation.Op) error {
	request := c.engine.Borrow()
	defer c.engine.Return(request)
	if err := c.fill(request, ops, false); err != nil || !onDevice(ops) {
		return err
	}
	_, _, err := c.deviceBuffers(ops)
	return refusedByGPU(err)
}

// fill checks operations and adds them to a request.
func (c *Communicator) fill(request *engine.Request, ops []operation.Op, allowOverlap bool) error {
	for i := range ops {
		op, checked := &ops[i], request.Add()
		if err := op.Check(c.rank, c.size, &checked.Checked); err != nil {
			return failure.Invalid(op.Kind.String(), err)
		}
	}
	if len(ops) > 1 && !allowOverlap && !operation.Disjoint(ops, c.rank) {
		return failure.Invalid("Do or Start", errors.New("a message shares a buffer with another operation, and one of them writes it"))
	}
	return nil
}

// Estimate returns the cost model's time for an operation, as if its buffers were in host memory.
func (c *Communicator) Estimate(op *operation.Op) (time.Duration, error) {
	var checked operation.Checked
	err := op.Check(c.rank, c.size, &checked)
	if err != nil {
		return 0, failure.Invalid(op.Kind.String(), err)
	}
	if op.Kind.PointToPoint() {
		return c.planner.EstimateMessage(checked.Peer, int(checked.Count)*checked.Type.Size()), nil
	}
	return c.planner.Estimate(&checked.Shape), nil
}

// startFast tries the fast paths with one operation, and works on it for up to wait. A collective whose peers
// are late gets a request, with a context of its own. An operation that has not run is for the general path.
func (c *Communicator) startFast(ops []operation.Op, wait, timeout time.Duration) (ran bool, late *Request) {
	op := &ops[0]
	if op.Kind.PointToPoint() {
		return c.pass(context.Background(), ops, wait > 0) == nil, nil
	}
	count, may := mayExchange(op, c.size)
	if !may {
		return false, nil
	}
	made := exchanged(op, count)
	ran = c.engine.StartExchange(&made, op.Dst.Data, op.Src.Data, wait, func() (context.Context, *engine.Request) {
		late = c.newCancellableRequest(timeout)
		late.inner = engine.NewRequest()
		return late.ctx, late.inner
	})
	return ran, late
}

// Small calls try the engine's fast paths first, where making a request would take longer than the call.

// mayExchange reports whether op may try the engine's fast path, and with what count. That takes
// only a call that check has passed before, so only the buffers are left to check.
func mayExchange(op *operation.Op, ranks int) (count int, may bool) {
	dst, src := &op.Dst, &op.Src
	switch count = src.Length; op.Kind {
	case operation.Barrier:
		return 0, true
	case operation.AllReduce, operation.Reduce, operation.Broadcast:
		may = dst.Length == count && op.Rank < ranks && op.Rank >= 0
	case operation.AllGather:
		may = dst.Length == count*ranks
	case operation.ReduceScatter:
		count, may = dst.Length, dst.Length*ranks == count
	case operation.AllToAll:
		count = src.Length / ranks
		may = dst.Length == src.Length && count*ranks == src.Length
	}
	return count, may && op.Reduction < operation.Reduction(reduce.Limit) && op.Reduction != operation.Reduction(reduce.ScaledSum) &&
		dst.Type == src.Type && dst.Data != nil && src.Data != nil && dst.Device|src.Device == 0 &&
		(dst.Data == src.Data && op.Kind != operation.AllToAll && dst.Length == src.Length || !operation.Overlap(dst, src))
}

// exchanged returns the call of an op that may try the fast path.
func exchanged(op *operation.Op, count int) operation.Call {
	return operation.Call{Kind: op.Kind, Type: op.Src.Type, Op: reduce.Op(op.Reduction), Root: int32(op.Rank), Count: int64(count)}
}

// pass tries the fast path with one message, or one each way, and returns the operations that are left.
func (c *Communicator) pass(ctx context.Context, ops []operation.Op, waits bool) []operation.Op {
	var room [2]engine.Message
	var out, in *engine.Message
	for i := range ops {
		op, buffer := &ops[i], &ops[i].Src
		switch {
		case op.Kind == operation.Send && out == nil:
			out = &room[i]
		case op.Kind == operation.Recv && !op.AnySource && in == nil:
			in, buffer = &room[i], &op.Dst
		default:
			return ops
		}
		if op.Rank < 0 || op.Rank >= c.size || op.Tag < 0 || buffer.Data == nil || buffer.Device != 0 || !buffer.Valid() {
			return ops
		}
		room[i] = engine.Message{Data: buffer.Data, Count: buffer.Length, Peer: op.Rank, Tag: op.Tag, Type: buffer.Type}
	}
	if len(ops) == 2 && !operation.Disjoint(ops, c.rank) {
		return ops
	}
	switch sent, received := c.engine.Pass(ctx, out, in, waits); {
	case received, sent && in == nil:
		return nil
	case sent && in == &room[0]:
		return ops[:1]
	case sent:
		return ops[1:]
	}
	return ops
}
