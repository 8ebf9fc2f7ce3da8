package onesided

import (
	"context"
	"errors"
	"slices"

	"github.com/tutti-ccl/tutti/internal/operation"
)

// Request is a transfer that has been started. It is safe for concurrent use.
type Request struct {
	op     Op // only what names it in errors, and its target
	ctx    context.Context
	cancel context.CancelFunc
	done   chan struct{}
	err    error // written once, before done is closed

	mayEndSoon bool // it is a pull between GPUs that waits behind no other transfer
}

// Do runs a transfer, and returns its result.
func (a *Agent) Do(ctx context.Context, op *Op) error {
	r := a.Start(ctx, op)
	r.await(r.ctx)
	<-r.done
	return r.err
}

// Start starts a transfer, which the end of ctx cancels. It keeps no reference to op, to its lists or to its note.
func (a *Agent) Start(ctx context.Context, op *Op) *Request {
	r := &Request{
		op:     Op{Kind: op.Kind, Remote: op.Remote, Peer: op.Peer},
		ctx:    context.Background(),
		cancel: func() {},
		done:   make(chan struct{}),
	}
	if ctx == nil {
		r.end(errNilContext)
		return r
	}
	r.ctx, r.cancel = context.WithCancel(ctx)
	if err := a.start(r, op); err != nil {
		r.end(err)
	}
	return r
}

// accepted is a transfer whose arguments have been checked.
type accepted struct {
	*Request
	local *Region
	term  context.Context // the local region's when the transfer was started, so that a later revocation ends it
	list  transferList
	open  openMessage
}

// start checks a transfer, and begins it at once or when its conditions hold.
func (a *Agent) start(r *Request, op *Op) (err error) {
	t := accepted{Request: r}
	if t.local, t.list, err = op.check(a); err != nil {
		return err
	}
	if t.term, err = t.local.currentTerm(); err != nil {
		return err
	}
	t.open = op.open()
	if len(op.After) == 0 {
		return t.begin(true)
	}
	go t.beginAfter(slices.Clone(op.After))
	return nil
}

func (t accepted) beginAfter(conditions []Condition) {
	err := t.awaitAll(conditions)
	if err == nil {
		err = t.begin(false)
	}
	if err != nil {
		t.end(err)
	}
}

func (t *accepted) awaitAll(conditions []Condition) error {
	ctx, cancel := context.WithCancel(t.ctx)
	defer cancel()
	defer context.AfterFunc(t.term, cancel)()
	for _, c := range conditions {
		if err := c.Wait(ctx); err != nil {
			if errors.Is(err, context.Canceled) && t.term.Err() != nil {
				return t.local.endedLocally(context.Cause(t.term))
			}
			return err
		}
	}
	return nil
}

// begin makes the initiator's flow, and posts it to the link's progress thread.
// OnCaller says that Start has not returned yet, so that no other goroutine has the request.
func (t *accepted) begin(onCaller bool) error {
	if err := t.ctx.Err(); err != nil {
		return err
	}
	r := t.Request
	p, err := r.op.target(t.local.agent)
	if err != nil {
		return err
	}
	f := p.newFlow(t.open.Push, t.open)
	f.request = r
	f.region = t.local
	f.list = t.list
	f.describe(t.list)
	blocks := f.blocksForHead()
	var packsHead bool
	started, err := t.local.admitOwn(t.term, f, func(alone bool) bool {
		packsHead = alone && blocks != nil // behind other transfers, a head would only cost a launch and pinned memory
		f.awaitsHead = packsHead
		if onCaller {
			r.mayEndSoon = alone && f.pullsToLocalGPU()
		}
		return p.post(f.initiate)
	})
	if started && packsHead {
		f.packHead(t.local.mem.Device, blocks)
	}
	if !started && err == nil { // the link is ending, and its cause may take a liveness probe to find
		go func() { r.end(p.awaitEnd()) }()
	}
	return err
}

func (r *Request) end(err error) {
	r.err = inCall(err, "%v", &r.op)
	r.cancel()
	close(r.done)
}

// Done is closed when the transfer has ended, and the local region is no longer used.
func (r *Request) Done() <-chan struct{} { return r.done }

// Wait returns the transfer's result. If ctx ends first it returns ctx's error, and the transfer goes on.
func (r *Request) Wait(ctx context.Context) error {
	if ctx == nil {
		return inCall(errNilContext, "Wait")
	}
	r.await(ctx)
	if !operation.Ended(r.done) && r.ctx.Err() == nil {
		return inCall(ctx.Err(), "wait for a %v", &r.op)
	}
	<-r.done // if it has been cancelled, a caller with the same context expects its end
	return r.err
}

// Cancel stops the transfer, and returns its result.
func (r *Request) Cancel() error {
	r.cancel()
	<-r.done
	return r.err
}
