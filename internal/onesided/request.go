package onesided

import (
	"context"
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// MaxNote is the most bytes in a notification.
const MaxNote = 16 << 10

// Op describes a transfer between a local region and a peer's.
type Op struct {
	Push   bool
	Local  *Region
	Remote Handle
	Ranges []memory.Piece
	Blocks *Blocks // if set, it takes the place of Ranges
	Notify bool    // the target gets Note as an event
	Note   []byte
}

// String names the direction and the peer's region.
func (o Op) String() string {
	if o.Push {
		return fmt.Sprint("push to ", o.Remote)
	}
	return fmt.Sprint("pull from ", o.Remote)
}

// list checks a transfer's arguments, and returns what it moves.
func (o *Op) list(a *Agent) (transferList, error) {
	switch {
	case o.Local == nil || o.Local.agent != a:
		return nil, invalid("the local region is not this agent's")
	case o.Remote == Handle{}:
		return nil, invalid("the zero Handle names no region")
	case len(o.Note) > MaxNote:
		return nil, invalid("a note of %d bytes is past the limit of %d", len(o.Note), MaxNote)
	}
	dst, src := &o.Local.ref, &o.Remote.ref
	if o.Push {
		dst, src = src, dst
	}
	if o.Blocks != nil {
		return o.Blocks.list(&dst.layout, &src.layout)
	}
	return rangePieces(o.Ranges, dst.size, src.size)
}

// Request is a transfer that has been started. It is safe for concurrent use.
type Request struct {
	op     Op // only what names it in errors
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
		op:     Op{Push: op.Push, Remote: op.Remote},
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

// start makes the initiator's flow, and posts it to the link's progress thread.
func (a *Agent) start(r *Request, op *Op) error {
	moved, err := op.list(a)
	if err != nil {
		return err
	}
	if err := r.ctx.Err(); err != nil {
		return err
	}
	p, err := a.ownerOf(&op.Remote.ref)
	if err != nil {
		return err
	}
	f := p.newFlow(op.Push, openMessage{
		Push: op.Push, Name: op.Remote.ref.name, Generation: op.Remote.ref.generation, Grant: op.Remote.ref.grant,
		RegionSize: op.Remote.ref.size, Notify: op.Notify, Note: slices.Clone(op.Note),
	})
	f.request = r
	f.region = op.Local
	f.list = moved
	f.describe(moved)
	blocks := f.blocksForHead()
	var packsHead bool
	started, err := op.Local.admitOwn(f, func(alone bool) bool {
		packsHead = alone && blocks != nil // behind other transfers, a head would only cost a launch and pinned memory
		f.awaitsHead = packsHead
		r.mayEndSoon = alone && f.pullsToLocalGPU()
		return p.post(f.initiate)
	})
	if started && packsHead {
		f.packHead(op.Local.mem.Device, blocks)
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
