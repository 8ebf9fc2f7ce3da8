package main

// #include "core.h"
import "C"

import (
	"context"
	"slices"

	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// batch is a group's operations on one communicator, up to the next child that is made of it.
type batch struct {
	comm     *comm
	ops      []ncclOp
	launched bool // it has been queued with no submission

	fences   []gpu.Fence // the points in their streams for which its pinned buffers wait
	fenceErr error       // why a fence is missing
}

// submission is the operations of one call of Submit.
type submission struct {
	*communicator.Request
	comm     *comm
	cancel   context.CancelFunc
	onDevice bool
}

// clashes reports whether an operation has host buffers where the batch has device buffers, or the reverse.
func (b *batch) clashes(o *ncclOp) bool {
	i := slices.IndexFunc(b.ops, func(o ncclOp) bool { return o.onHost || o.onDevice })
	return i >= 0 && (b.ops[i].onHost && o.onDevice || b.ops[i].onDevice && o.onHost)
}

// takeMessages removes the Sends and Recvs from a batch, which may be nil. A group's messages
// must stay in one batch: on a stream, a Send would wait for ever for a Recv that is queued behind it.
func (b *batch) takeMessages() (messages []ncclOp) {
	if b == nil {
		return nil
	}
	var collectives []ncclOp
	for _, o := range b.ops {
		if o.op.Kind.PointToPoint() {
			messages = append(messages, o)
		} else {
			collectives = append(collectives, o)
		}
	}
	b.ops = collectives
	return messages
}

// launch queues a batch of one collective with no submission, if the thread has no deadline and the communicator can do that.
func (b *batch) launch(self *C.caller) bool {
	b.launched = len(b.ops) == 1 && b.comm.launch(self, &b.ops[0])
	return b.launched
}

func (c *comm) launch(self *C.caller, o *ncclOp) bool {
	if !o.onDevice || self.timeout != 0 {
		return false
	}
	c.calls.Add(1) // a launch blocks while its stream is full
	defer c.calls.Add(-1)
	return c.runtime.Launch(&o.op, o.stream)
}

// start hands a batch to its communicator. reports says that the caller's own call returns an error that arises
// meanwhile, and mayCancel that the caller may cancel the submission.
func (b *batch) start(self *C.caller, reports, mayCancel bool) *submission {
	s := &submission{comm: b.comm}
	newContext := contextOf
	if mayCancel || b.hasPinned() {
		newContext = cancellable
	}
	ctx, cancel := newContext(self)
	s.cancel = cancel
	ops := make([]operation.Op, 0, 1)
	queueing := gpu.Queueing{Reports: reports, Located: true, ReplayTimeout: duration(self.timeout)}
	for i := range b.ops {
		o := &b.ops[i]
		ops = append(ops, o.op)
		if o.factorAt != 0 {
			queueing.Factors = append(queueing.Factors, make([]gpu.Pointer, i+1-len(queueing.Factors))...)
			queueing.Factors[i] = o.factorAt
		}
		switch {
		case !o.onDevice:
		case !s.onDevice:
			s.onDevice, queueing.Stream = true, o.stream
		case o.stream != queueing.Stream && !slices.Contains(queueing.Others, o.stream):
			queueing.Others = append(queueing.Others, o.stream)
		}
	}
	options := communicator.SubmitOptions{AllowOverlap: true}
	if s.onDevice {
		options.Queueing = &queueing
	}
	// Submit blocks while a stream is full, and an abort from another thread must see that it has something to cut short.
	b.comm.calls.Add(1)
	defer b.comm.calls.Add(-1)
	if b.awaitFences(ctx) != nil {
		cancel() // so that the operations fail, and do not run on data that is not there yet
	}
	started, err := b.comm.runtime.Submit(ctx, ops, options)
	s.Request = communicator.AsRequest(started, err)
	if err != nil { // a bad argument has no effect
		cancel()
		return s
	}
	b.comm.remember(s)
	return s
}

func (s *submission) unfinished() bool { return !operation.Ended(s.Done()) }

// failedOnAStream reports whether the operations have failed, and so may be holding their stream.
func (s *submission) failedOnAStream() bool {
	return s.onDevice && operation.Ended(s.Done()) && s.Wait(context.Background()) != nil
}

// result waits for operations on host memory. Of those on a stream, it returns only what has gone wrong already.
func (s *submission) result() error {
	if s.onDevice && !operation.Ended(s.Done()) {
		return s.comm.explain(s.comm.runtime.Err())
	}
	return s.comm.explain(s.Wait(context.Background()))
}
