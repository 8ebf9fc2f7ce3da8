package main

// #include "core.h"
import "C"

import (
	"context"
	"errors"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

//export coreStart
func coreStart(self *C.caller, handle C.uintptr_t, given *C.tuttiOp_t, count C.size_t, milliseconds C.int64_t, out *C.uintptr_t) C.ncclResult_t {
	attend := duration(max(milliseconds, 0))
	return starting(self, handle, out, func(c *comm) error {
		if count == 1 && given != nil {
			return c.startOne(self, given, attend, out)
		}
		ops, err := c.readAll(given, count)
		if err != nil {
			return err
		}
		return c.start(self, attend, ops...).handOut(out)
	})
}

var startSmall = operation.StartSmall.(func(c *tutti.Comm, op tutti.Op, attend, timeout time.Duration) (bool, *tutti.Request, context.CancelFunc))

// startOne tries the engine's fast paths first. An operation that they finish allocates nothing.
func (c *comm) startOne(self *C.caller, given *C.tuttiOp_t, attend time.Duration, out *C.uintptr_t) error {
	op, err := c.read(given)
	if err != nil {
		return err
	}
	ran, late, cancel := startSmall(c.inner, op, attend, duration(self.timeout))
	switch {
	case !ran:
		return c.start(self, attend, op).handOut(out)
	case late != nil:
		f := &flight{Request: late, comm: c, cancel: cancel}
		return f.handOut(out)
	}
	return nil
}

func (c *comm) start(self *C.caller, attend time.Duration, ops ...tutti.Op) *flight {
	ctx, cancel := cancellable(self)
	ctx = operation.In(ctx, operation.Manner{Overlap: true, Attend: attend})
	return &flight{Request: c.inner.Start(ctx, ops...), comm: c, cancel: cancel}
}

//export coreEnqueue
func coreEnqueue(self *C.caller, handle C.uintptr_t, given *C.tuttiOp_t, count C.size_t, stream C.uintptr_t, out *C.uintptr_t) C.ncclResult_t {
	return starting(self, handle, out, func(c *comm) error {
		if c.ordinal < 0 {
			return invalid("this communicator has no GPU%s", c.whyNoGPU())
		}
		ops, err := c.readAll(given, count)
		if err != nil {
			return err
		}
		for i, op := range unsafe.Slice(given, count) {
			if op.onDevice == 0 && op.kind != C.tuttiOpBarrier {
				return invalid("operation %d is on host memory, which no stream orders: give it to tuttiStart", i)
			}
		}
		c.noteOperation()
		ctx, cancel := cancellable(self)
		ctx = gpu.OnStream(ctx, &gpu.Queueing{Stream: gpu.Stream(stream), Reports: true})
		ctx = operation.In(ctx, operation.Manner{Overlap: true})
		f := &flight{Request: c.inner.Start(ctx, ops...), comm: c, cancel: cancel, onDevice: true}
		return f.handOut(out)
	})
}

//export coreRecvAny
func coreRecvAny(self *C.caller, handle C.uintptr_t, given *C.operation, source *C.int, out *C.uintptr_t) C.ncclResult_t {
	return starting(self, handle, out, func(c *comm) error {
		typ, err := elementType(given.datatype)
		if err != nil {
			return err
		}
		if given.count > maxCount {
			return invalid("a count of %d", uint64(given.count))
		}
		var to side
		to.Length, to.Type = int(given.count), typ
		if given.count > 0 {
			to.Data = given.dst
		}
		err = c.locate(&to)
		if err != nil {
			return err
		}
		var sender int
		tellSender := func(succeeded bool) {
			if succeeded && source != nil {
				*source = C.int(sender)
			}
		}
		ctx, cancel := cancellable(self)
		ctx = operation.In(ctx, operation.Manner{OnEnd: tellSender})
		op := tutti.RecvAny(tutti.Buffer(to.Opaque()), int(given.tag), &sender)
		f := &flight{Request: c.inner.Start(ctx, op), comm: c, cancel: cancel}
		return f.handOut(out)
	})
}

// starting runs a call from C that starts operations and may make a request of them.
// An abort from another thread sees the call until it returns, and the request from then on.
func starting(self *C.caller, handle C.uintptr_t, out *C.uintptr_t, start func(*comm) error) C.ncclResult_t {
	return produce(self, out, func() error {
		c, err := comms.get(handle)
		if err != nil {
			return err
		}
		err = c.inService(self)
		if err != nil {
			return err
		}
		c.calls.Add(1)
		defer c.calls.Add(-1)
		return start(c)
	})
}

// handOut returns the result of operations that have ended, and otherwise makes a request of them.
func (f *flight) handOut(out *C.uintptr_t) error {
	if operation.Ended(f.Done()) {
		return f.conclude()
	}
	*out = requests.add(&request{done: f.Done(), result: f.conclude, cancel: f.cancel, flight: f})
	return errInProgress
}

// conclude returns the result of operations that have ended, and frees their context.
func (f *flight) conclude() error {
	defer f.cancel()
	err := f.Wait(context.Background())
	if err != nil && f.onDevice && !errors.Is(err, tutti.ErrInvalidArgument) {
		f.comm.noteHold()
	}
	return err
}

// hasRequest reports whether some operations of tuttiStart or its kin, whose request has not been freed, pass a test.
func (c *comm) hasRequest(test func(*flight) bool) bool {
	for _, r := range requests.all {
		if r.flight != nil && r.flight.comm == c && test(r.flight) {
			return true
		}
	}
	return false
}
