package communicator

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/gpu/exec"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// UntilDone is the [SubmitOptions.Wait] of a blocking call.
const UntilDone = engine.UntilDone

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

// Submit runs operations. It is the one entry for Go, C and Python, apart from the short cut in Do.
//
// It returns either a request, whose Wait gives the result, or no request and the result itself. There is no request
// if the call is blocking, if a fast path has finished it, if a CUDA graph has captured it, or if
// an argument is bad, in which case nothing has run.
// Submit does not keep ops, and it allocates nothing for a blocking call on host memory or for a fast path that succeeds.
func (c *Communicator) Submit(ctx context.Context, ops []operation.Op, options SubmitOptions) (*Request, error) {
	if ctx == nil {
		return nil, failure.Invalid("Do or Start", errNilContext)
	}
	if c.gpu != nil {
		c.gpu.Report()
		if options.Queueing == nil && c.mustFollowReplays(ops) {
			return c.submitBetweenReplays(ctx, ops, &options)
		}
	}
	// One operation and a pair of messages, which may take a fast path, are checked into the stack.
	switch len(ops) {
	case 1:
		var checked [1]operation.Checked
		return c.submit(ctx, ops, checked[:], &options)
	case 2:
		var checked [2]operation.Checked
		return c.submit(ctx, ops, checked[:], &options)
	}
	checked := borrowChecked(len(ops))
	defer returnChecked(checked)
	return c.submit(ctx, ops, *checked, &options)
}

// Do is Submit for a blocking call. On a rank with no GPU, the usual calls go straight to the engine's fast paths.
func (c *Communicator) Do(ctx context.Context, ops []operation.Op) error {
	switch {
	case len(ops) == 0 || c.gpu != nil || ctx == nil || onDevice(ops):
	case ops[0].Kind.PointToPoint():
		if ops = c.engine.Exchange(ctx, ops); len(ops) == 0 {
			return nil
		}
	case len(ops) == 1:
		outcome, invalid := c.engine.Do(ctx, &ops[0])
		if invalid != nil {
			return failure.Invalid(ops[0].Kind.String(), invalid)
		}
		if outcome != nil {
			return c.result(outcome)
		}
		return nil
	}
	_, err := c.Submit(ctx, ops, SubmitOptions{Wait: UntilDone})
	return err
}

// submit is Submit, with room for the checked operations that is zero.
func (c *Communicator) submit(
	ctx context.Context, ops []operation.Op, checked []operation.Checked, options *SubmitOptions,
) (*Request, error) {
	if err := c.check(ops, checked, options.AllowOverlap); err != nil {
		return nil, err
	}
	blocks := options.Wait == UntilDone
	if onDevice(ops) || !blocks && (options.OnEnd != nil || options.Queueing != nil) {
		return c.submitPrepared(ctx, ops, checked, options)
	}
	c.noteHostCollectives(ops)
	if !blocks {
		return c.start(ctx, checked, options), nil
	}
	if _, outcome := c.engine.Submit(ctx, checked, engine.Options{Wait: UntilDone}); outcome != nil {
		return nil, c.result(outcome)
	}
	return nil, nil
}

// start gives the engine operations for which the caller does not block. It returns nil if a fast path has finished them.
func (c *Communicator) start(ctx context.Context, checked []operation.Checked, options *SubmitOptions) *Request {
	var r *Request
	if options.OwnContext {
		ctx = context.Background()
	}
	inner, _ := c.engine.Submit(ctx, checked, engine.Options{Wait: options.Wait, NewContext: func() context.Context {
		r = c.newRequest(ctx, options)
		return r.ctx
	}})
	if inner != nil {
		r.inner = inner
	}
	return r
}

// submitPrepared runs operations whose request must be prepared before the engine has it: with an
// OnEnd, with programs for the GPU, or with a place on a stream. They take no fast path.
func (c *Communicator) submitPrepared(
	ctx context.Context, ops []operation.Op, checked []operation.Checked, options *SubmitOptions,
) (*Request, error) {
	if options.Wait == UntilDone {
		request := engine.NewRequest(checked)
		if err := c.dispatch(ctx, request, ops, UntilDone); err != nil {
			return nil, err
		}
		return nil, c.result(&request.Outcome)
	}
	r := c.newRequest(ctx, options)
	r.inner = engine.NewRequest(checked)
	r.inner.OnEnd = options.OnEnd
	var captured bool
	var err error
	if options.Queueing != nil {
		captured, err = c.enqueue(r.ctx, r.inner, ops, options.Queueing)
	} else {
		err = c.dispatch(r.ctx, r.inner, ops, options.Wait)
	}
	if captured || err != nil {
		r.Cancel()
		return nil, err
	}
	return r, nil
}

// newRequest returns a request that has its context, and has yet to get its operations.
func (c *Communicator) newRequest(ctx context.Context, options *SubmitOptions) *Request {
	if options.OwnContext {
		return c.newCancellableRequest(options.Timeout)
	}
	return &Request{comm: c, ctx: ctx}
}

// dispatch hands a request to the engine, with programs if it is on device memory.
func (c *Communicator) dispatch(ctx context.Context, request *engine.Request, ops []operation.Op, wait time.Duration) error {
	useGPU, err := c.prepareForGPU(ctx, request, ops)
	switch {
	case err != nil:
		return err
	case !useGPU:
		c.noteHostCollectives(ops)
	case c.mustFollowReplays(ops):
		wait = UntilDone // since the program's next launch of a graph would not wait for it
	}
	c.engine.Start(ctx, request, wait)
	return nil
}

// Check returns the error with which Submit would refuse operations for their arguments, and runs nothing.
// The caller has located the buffers, so the driver is not asked about them again.
func (c *Communicator) Check(ops []operation.Op) error { return c.checkArguments(ops, false) }

func (c *Communicator) checkArguments(ops []operation.Op, allowOverlap bool) error {
	checked := borrowChecked(len(ops))
	defer returnChecked(checked)
	if err := c.check(ops, *checked, allowOverlap); err != nil || !onDevice(ops) {
		return err
	}
	_, _, err := c.deviceBuffers(ops, make([]exec.Buffers, 1))
	return refusedByGPU(err)
}

var errSharedBuffer = errors.New("a message shares a buffer with another operation, and one of them writes it")

// check checks each operation into checked, which must be zero, and then checks that they can run together.
func (c *Communicator) check(ops []operation.Op, checked []operation.Checked, allowOverlap bool) error {
	for i := range ops {
		if err := ops[i].Check(c.rank, c.size, &checked[i]); err != nil {
			return failure.Invalid(ops[i].Kind.String(), err)
		}
	}
	if len(ops) > 1 && !allowOverlap && !operation.Disjoint(ops, c.rank) {
		return failure.Invalid("Do or Start", errSharedBuffer)
	}
	return nil
}

// checkedLists lets a call with many operations check them without allocating. Its lists are zero.
var checkedLists = sync.Pool{New: func() any { return new([]operation.Checked) }}

func borrowChecked(n int) *[]operation.Checked {
	list := checkedLists.Get().(*[]operation.Checked)
	*list = slices.Grow((*list)[:0], n)[:n]
	return list
}

func returnChecked(list *[]operation.Checked) {
	clear(*list)
	checkedLists.Put(list)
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
