package main

// #include "core.h"
import "C"

import (
	"context"
	"slices"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// batch is a group's operations on one communicator, up to the next child that is made of it.
type batch struct {
	comm   *comm
	orders []order

	fences   []gpu.Fence // for which its pinned buffers wait
	unfenced error       // why a fence is missing
}

// flight is operations that have been started together.
type flight struct {
	*tutti.Request
	comm     *comm
	cancel   context.CancelFunc
	onDevice bool
}

// clashes reports whether an operation has host buffers where the batch has device buffers, or the reverse.
func (b *batch) clashes(o *order) bool {
	i := slices.IndexFunc(b.orders, func(o order) bool { return o.onHost || o.onDevice })
	return i >= 0 && (b.orders[i].onHost && o.onDevice || b.orders[i].onDevice && o.onHost)
}

// takeMessages removes the Sends and Recvs from a batch, which may be nil. A group's messages
// must stay in one batch: on a stream, a Send would wait for ever for a Recv that is queued behind it.
func (b *batch) takeMessages() (messages []order) {
	if b == nil {
		return nil
	}
	var collectives []order
	for _, o := range b.orders {
		if o.isMessage {
			messages = append(messages, o)
		} else {
			collectives = append(collectives, o)
		}
	}
	b.orders = collectives
	return messages
}

// start hands a batch to its communicator. reports says that the caller's own call returns an error that arises meanwhile.
func (b *batch) start(self *C.caller, reports bool) *flight {
	ctx, cancel := cancellable(self)
	var ops []tutti.Op
	var streams []gpu.Stream
	var factors []gpu.Pointer
	for _, o := range b.orders {
		ops = append(ops, o.op)
		factors = append(factors, o.factorAt)
		if o.onDevice && !slices.Contains(streams, o.stream) {
			streams = append(streams, o.stream)
		}
	}
	f := &flight{comm: b.comm, cancel: cancel, onDevice: streams != nil}
	if f.onDevice {
		ctx = gpu.OnStream(ctx, &gpu.Queueing{Stream: streams[0], Others: streams[1:], Factors: factors, Reports: reports})
	}
	// Start blocks while a stream is full, and an abort from another thread must see that it has something to cut short.
	b.comm.calls.Add(1)
	defer b.comm.calls.Add(-1)
	if b.awaitFences(ctx) != nil {
		cancel() // so that the operations fail, and do not run on data that is not there yet
	}
	f.Request = b.comm.inner.Start(operation.In(ctx, operation.Manner{Overlap: true}), ops...)
	b.comm.remember(f)
	return f
}

func (f *flight) unfinished() bool { return !operation.Ended(f.Done()) }

func (f *flight) failedOnAStream() bool {
	return f.onDevice && operation.Ended(f.Done()) && f.Wait(context.Background()) != nil
}

// result waits for operations on host memory. Of those on a stream, it returns only what has gone wrong already.
func (f *flight) result() error {
	if f.onDevice && !operation.Ended(f.Done()) {
		return f.comm.explain(f.comm.inner.Err())
	}
	return f.comm.explain(f.Wait(context.Background()))
}
