package engine

import (
	"context"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Op is an operation whose arguments have been checked.
type Op struct {
	operation.Checked
	Program Program // nil unless its buffers are on a device
}

// pendingOp is an Op in progress.
type pendingOp struct {
	Op
	link[pendingOp]
	request *Request
	seq     uint64 // 0 until it starts
	began   recorder.Timestamp
	done    bool
	message transfer // of a Send or Recv
	matched bool     // a message has come for it
	inPart  bool     // a part of its program is running
}

// Outcome is how a request ended. The zero value is success.
type Outcome struct {
	Refused bool // the engine was closed
	Failure *failure.Notice
	During  operation.Record // the request's first operation that did not finish

	// If its own context had ended by then: with what, and what it was waiting for.
	Ended      error
	Collective bool
	Peers      []int
}

// Request is a group of operations that end together.
type Request struct {
	Outcome Outcome // valid once the request has ended
	// OnEnd, if it is set, is called just before the request ends.
	OnEnd func(succeeded bool)

	ctx          context.Context
	operations   []pendingOp
	left         int      // operations that have not finished
	older, newer *Request // in Engine.requests
	ended        bool
	signal       chan struct{} // gets a value when it ends, if its caller is not the driver
	signals      bool
	closes       bool              // signal is closed instead
	watchers     []chan<- struct{} // each gets a value when it ends
	watched      bool              // the end of ctx would wake the driver
	watch        *contextWatch     // nil unless it is watched and ctx can end
}

var requestPool = sync.Pool{New: func() any { return &Request{signal: make(chan struct{}, 1)} }}

// Borrow returns an empty request for Do.
func (e *Engine) Borrow() *Request {
	if r := e.spare.Swap(nil); r != nil {
		return r
	}
	return requestPool.Get().(*Request)
}

// Return takes back a borrowed request.
func (e *Engine) Return(r *Request) {
	clear(r.operations)
	r.operations, r.ctx, r.ended, r.signals = r.operations[:0], nil, false, false
	if r.Outcome.Failure != nil || r.Outcome.Refused {
		r.Outcome = Outcome{}
	}
	if !e.spare.CompareAndSwap(nil, r) {
		requestPool.Put(r)
	}
}

// NewRequest returns an empty request for Start.
func NewRequest() *Request { return &Request{signal: make(chan struct{}), closes: true} }

// Add returns the zero Op that it appends, for the caller to fill in.
func (r *Request) Add() *Op {
	n := len(r.operations)
	r.operations = slices.Grow(r.operations, 1)[:n+1]
	return &r.operations[n].Op
}

// Ops yields the operations that have been added.
func (r *Request) Ops(yield func(*Op) bool) {
	for i := range r.operations {
		if !yield(&r.operations[i].Op) {
			return
		}
	}
}

// Detach copies the counts and offsets, so that a caller who does not wait may change them.
func (r *Request) Detach() {
	for i := range r.operations {
		r.operations[i].Shape = r.operations[i].Clone()
	}
}

// Done is closed when a request from NewRequest has ended.
func (r *Request) Done() <-chan struct{} { return r.signal }

// Refuse ends a request that was never started.
func (r *Request) Refuse() {
	r.Outcome.Refused = true
	r.end()
}

func (r *Request) end() {
	if r.OnEnd != nil {
		r.OnEnd(r.Outcome.Failure == nil && !r.Outcome.Refused)
		r.OnEnd = nil
	}
	r.ended = true
	for _, watcher := range r.watchers {
		watcher <- struct{}{}
	}
	if r.watchers = nil; r.closes {
		r.operations, r.ctx = nil, nil
		close(r.signal)
	} else if r.signals {
		r.signal <- struct{}{}
	}
}

// Do runs a borrowed request to its end.
func (e *Engine) Do(ctx context.Context, r *Request) {
	if !e.token.TryLock() {
		r.signals = true
		e.Start(ctx, r)
		<-r.signal
		return
	}
	e.admitOwn(ctx, r)
	e.drive(func() bool { return r.ended })
	e.release()
}

// admitOwn is for a caller that has taken the token.
func (e *Engine) admitOwn(ctx context.Context, r *Request) {
	if e.hasMail.Load() {
		e.readMail() // what this goroutine started earlier goes first
	}
	r.ctx = ctx
	if !e.closing() {
		e.admit(r)
	} else {
		r.Refuse()
	}
}

// Start runs a request in the background.
func (e *Engine) Start(ctx context.Context, r *Request) {
	if r.ctx = ctx; !e.post(letter{request: r}) {
		r.Refuse()
	}
}

// Attend is Start, but first drives the request on this goroutine, for some time at most.
func (e *Engine) Attend(ctx context.Context, r *Request, limit time.Duration) {
	if !e.token.TryLock() {
		e.Start(ctx, r)
		return
	}
	e.admitOwn(ctx, r)
	e.driveFor(r, limit)
	e.release()
}

// driveFor drives until a request has ended, for some time at most.
func (e *Engine) driveFor(r *Request, limit time.Duration) {
	if limit <= 0 || r.ended {
		return
	}
	over := false
	timer := time.AfterFunc(limit, func() { e.post(letter{run: func() { over = true }}) })
	e.drive(func() bool { return r.ended || over })
	timer.Stop()
}

func (e *Engine) admit(r *Request) {
	e.enlist(r)
	if err := r.ctx.Err(); err != nil && r.left > 0 {
		e.fail(e.gaveUp(err))
		return
	}
	if e.Failure() != nil {
		e.abandon()
		return
	}
	if r.left == 0 {
		e.retire(r)
		return
	}
	operations := r.operations // the last one to start may end the request
	for i := range operations {
		op := &operations[i]
		if op.request = r; op.Program != nil {
			e.programs++
		}
		switch {
		case !op.Kind.PointToPoint():
			e.queue.push(op)
		case op.Program != nil || len(e.held) > 0:
			e.held = append(e.held, op)
		default:
			e.startMessage(op, &op.Op, int(op.Count)*op.Type.Size())
		}
	}
}

func (e *Engine) enlist(r *Request) {
	r.left = len(r.operations)
	e.requests.add(r)
}

// startMessage starts an operation's message, which is the operation itself unless it has a program.
func (e *Engine) startMessage(op *pendingOp, message *Op, size int) {
	if op.seq == 0 {
		e.messages++
		timed := op.began != 0 // by a sleep while it was held, and no later sleep will come back to it
		op.seq, op.began = e.messages, e.journal.Begin(op.Bytes)
		if timed {
			op.began = recorder.Now()
		}
	}
	t := &op.message
	t.owner, t.header = op, wire.Header{Signature: wire.Signature{Record: operation.Record{Call: message.Call, Seq: op.seq, Digest: uint64(message.Tag)}}}
	if message.Kind == operation.Send {
		t.data = unsafe.Slice((*byte)(message.In), size)
		e.startSend(e.peer(op.Peer), t)
		return
	}
	t.data = unsafe.Slice((*byte)(message.Out), size)
	if op.Peer == AnySource {
		e.startRecvAny(t)
	} else {
		e.startRecv(e.peer(op.Peer), t)
	}
}

func (op *pendingOp) record() operation.Record {
	return operation.Record{Call: op.Call, Seq: op.seq, Digest: uint64(op.Tag)}
}

func (e *Engine) finish(op *pendingOp) {
	if op.inPart {
		op.inPart = false
		if op.Kind.PointToPoint() {
			e.held = append(e.held, op)
		}
		return
	}
	if op.Program != nil {
		e.programs, op.Program = e.programs-1, nil
	}
	r, record := op.request, op.record()
	e.journal.End(&record, op.Peer, op.Bytes, op.began)
	op.done, op.Out, op.In = true, nil, nil // a queue may still point here, and must keep no buffer alive
	if r.left--; r.left == 0 {
		e.retire(r)
	}
}

// retire ends a request. Its caller may reuse it at once.
func (e *Engine) retire(r *Request) {
	e.requests.remove(r)
	if r.watch != nil {
		e.unwatch(r)
	}
	e.polite = e.polite || r.signals || r.closes
	r.end()
}

// awaited returns the collective that holds up a request, if any, and the peers of its unfinished messages.
// A receive from any source waits for all that could send. The caller may append to the list, but not change it.
func (e *Engine) awaited(r *Request) (seq uint64, peers []int) {
	hasWildcard := false
	for i := range r.operations {
		switch op := &r.operations[i]; {
		case op.done:
		case !op.Kind.PointToPoint():
			seq = max(e.History.Latest(), 1)
		case op.Peer == AnySource:
			hasWildcard = true
		default:
			peers = append(peers, op.Peer)
		}
	}
	if hasWildcard {
		peers = append(e.possibleSenders(), peers...)
	}
	return seq, peers
}

// Awaited says the same of a started request, from any goroutine.
func (e *Engine) Awaited(r *Request) (seq uint64, peers []int) {
	answered := make(chan struct{})
	if e.post(letter{run: func() {
		seq, peers = e.awaited(r)
		close(answered)
	}}) {
		<-answered
	}
	return seq, slices.Clone(peers)
}

// Pending notes the requests made so far, and does not wait. What it returns waits until those have ended, and reports false if ctx did first.
func (e *Engine) Pending() (drain func(ctx context.Context) bool) {
	counted := make(chan chan struct{}, 1)
	posted := e.post(letter{run: func() {
		ends := make(chan struct{}, e.requests.count)
		for r := e.requests.first; r != nil; r = r.newer {
			r.watchers = append(r.watchers, ends)
		}
		counted <- ends
	}})
	return func(ctx context.Context) bool {
		if !posted {
			return true
		}
		ends := <-counted
		for range cap(ends) {
			select {
			case <-ends:
			case <-ctx.Done():
				return false
			}
		}
		return true
	}
}
