package engine

import (
	"context"
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/engine/p2p"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/recorder"
)

// Op is an operation whose arguments have been checked.
type Op struct {
	operation.Checked
	Program Program // nil unless its buffers are on a device
}

// pendingOp is an Op in progress. It belongs to the progress thread.
type pendingOp struct {
	Op
	request *Request
	seq     uint64             // its number among the collectives, or among the messages; 0 until it starts
	began   recorder.Timestamp // 0 unless it is being timed
	inPart  bool               // a part of its program is running
	done    bool

	// Of a collective:
	next *pendingOp // in the queue

	// Of a Send or Recv:
	matched  bool // a message has come for it
	messages *messages
	message  p2p.Message
}

func (op *pendingOp) record() (record operation.Record) {
	op.FillRecord(&record, op.seq)
	return record
}

// Outcome is how a request ended. The zero value is success.
type Outcome struct {
	Refused bool // the engine was closed
	Failure *failure.Notice
	During  operation.Record // the request's first operation that did not finish

	// The rest is set only if the request's own context had ended by the time of the failure.
	Ended      error // the context's error
	Collective bool  // the request was waiting for a collective
	Peers      []int // the peers of its unfinished messages
}

func (o *Outcome) succeeded() bool { return o.Failure == nil && !o.Refused }

// Request is a group of operations that end together. Its maker owns it until it is started, and the progress thread
// from then until it has ended.
type Request struct {
	Outcome Outcome // valid once the request has ended
	// OnEnd, if it is set, is called just before the request ends. It must not block.
	OnEnd func(succeeded bool)

	ctx        context.Context
	engine     *Engine // set only while the request is in the mailbox
	operations []pendingOp
	borrowed   *[]pendingOp // where operations came from, if they go back to spareOperations
	left       int          // operations that have not finished
	ended      bool
	onStream   bool
	// queuedInTime says that ctx had not ended when the request went to its stream, which may run it before it is admitted.
	queuedInTime bool

	// A request from NewRequest closes done when it ends. A reusable one sends on it instead, if its caller is blocked.
	done          chan struct{}
	reusable      bool
	callerBlocked bool
	listeners     []chan<- struct{} // each gets a value when the request ends

	older, newer *Request      // in the list of requests
	watched      bool          // the end of ctx would wake the progress thread
	watch        *contextWatch // nil unless the request is watched and ctx can end
}

// NewRequest returns a request for Start. It copies the counts and offsets, so that a caller who does not wait may change them.
func NewRequest(ops []operation.Checked) *Request {
	r := &Request{done: make(chan struct{})}
	r.fill(ops)
	for i := range r.operations {
		r.operations[i].Shape = r.operations[i].Clone()
	}
	return r
}

// spareOperations holds lists of operations that are zero.
var spareOperations = sync.Pool{New: func() any { return new([]pendingOp) }}

// NewRecycledRequest is NewRequest for collectives that have no counts, and whose programs have no parts. Nothing refers
// to those once they have ended, so a later request takes their memory.
func NewRecycledRequest(ops []operation.Checked) *Request {
	r := &Request{done: make(chan struct{}), borrowed: spareOperations.Get().(*[]pendingOp)}
	r.operations = *r.borrowed
	r.fill(ops)
	return r
}

// fill gives operations to a request that has none. Any room that its list has must be zero.
func (r *Request) fill(ops []operation.Checked) {
	r.operations = slices.Grow(r.operations, len(ops))[:len(ops)]
	for i := range ops {
		r.operations[i].Checked = ops[i]
	}
}

// Ops yields the operations of a request that has not been started, so that they can be given programs.
func (r *Request) Ops(yield func(*Op) bool) {
	for i := range r.operations {
		if !yield(&r.operations[i].Op) {
			return
		}
	}
}

// Done is closed when the request has ended.
func (r *Request) Done() <-chan struct{} { return r.done }

// refuse ends a request that came after Close.
func (r *Request) refuse() {
	r.Outcome.Refused = true
	r.end()
}

// wakesCaller reports whether the end of the request may make another goroutine runnable.
func (r *Request) wakesCaller() bool { return !r.reusable || r.callerBlocked }

// end gives a request back to its caller, who may reuse it at once.
func (r *Request) end() {
	if r.OnEnd != nil {
		r.OnEnd(r.Outcome.succeeded())
		r.OnEnd = nil
	}
	r.ended = true
	for _, listener := range r.listeners {
		listener <- struct{}{}
	}
	r.listeners = nil
	if r.borrowed != nil {
		clear(r.operations)
		*r.borrowed = r.operations[:0]
		spareOperations.Put(r.borrowed)
		r.borrowed = nil
	}
	switch {
	case !r.reusable:
		r.operations, r.ctx = nil, nil
		close(r.done)
	case r.callerBlocked:
		r.done <- struct{}{}
	}
}

// A blocking call allocates nothing, because it reuses a request: the engine's spare one, or else one from this pool.
var reusableRequests = sync.Pool{New: func() any { return &Request{done: make(chan struct{}, 1), reusable: true} }}

func (e *Engine) reuseRequest(ops []operation.Checked) *Request {
	r := e.spare.Swap(nil)
	if r == nil {
		r = reusableRequests.Get().(*Request)
	}
	r.fill(ops)
	return r
}

// recycle takes back a reusable request that has ended. It returns the outcome, or nil if that is success.
func (e *Engine) recycle(r *Request) (outcome *Outcome) {
	if !r.Outcome.succeeded() {
		outcome = new(r.Outcome)
		r.Outcome = Outcome{}
	}
	clear(r.operations)
	r.operations = r.operations[:0]
	r.ctx = nil
	r.ended, r.callerBlocked = false, false
	if !e.spare.CompareAndSwap(nil, r) {
		reusableRequests.Put(r)
	}
	return outcome
}
