package main

// #include "core.h"
import "C"

import (
	"context"
	"errors"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// This file has the calls that start operations and return a request if those
// have not ended: tuttiStart, tuttiEnqueue and tuttiRecvAny.

//export coreStart
func coreStart(
	self *C.caller, handle C.uintptr_t, given *C.tuttiOp_t, count C.size_t, milliseconds C.int64_t, out *C.uintptr_t,
) C.ncclResult_t {
	options := communicator.SubmitOptions{Wait: duration(max(milliseconds, 0)), AllowOverlap: true}
	return starting(self, handle, out, func(c *comm) error {
		if count == 1 && given != nil { // an operation that a fast path finishes must allocate nothing
			var one [1]operation.Op
			if err := c.read(given, &one[0]); err != nil {
				return err
			}
			return c.submit(self, one[:], options, out)
		}
		ops, err := c.readAll(given, count)
		if err != nil {
			return err
		}
		return c.submit(self, ops, options, out)
	})
}

//export coreEnqueue
func coreEnqueue(
	self *C.caller, handle C.uintptr_t, given *C.tuttiOp_t, count C.size_t, stream C.uintptr_t, out *C.uintptr_t,
) C.ncclResult_t {
	return starting(self, handle, out, func(c *comm) error {
		if c.ordinal < 0 {
			return c.errNoGPU()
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
		queueing := &gpu.Queueing{Stream: gpu.Stream(stream), Reports: true, ReplayTimeout: duration(self.timeout)}
		return c.submit(self, ops, communicator.SubmitOptions{AllowOverlap: true, Queueing: queueing}, out)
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
		dst := memory.View{Length: int(given.count), Type: typ}
		if given.count > 0 {
			dst.Data = given.dst
		}
		if err := c.locate(&dst); err != nil {
			return err
		}
		var sender int
		tellSender := func(succeeded bool) {
			if succeeded && source != nil {
				*source = C.int(sender)
			}
		}
		op := operation.Op{Kind: operation.Recv, AnySource: true, Dst: dst, Tag: int(given.tag), Source: &sender}
		return c.submit(self, []operation.Op{op}, communicator.SubmitOptions{OnEnd: tellSender}, out)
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
		err = c.awaitUsable(self)
		if err != nil {
			return err
		}
		c.calls.Add(1)
		defer c.calls.Add(-1)
		return start(c)
	})
}

// submit starts operations under the thread's timeout. It returns their
// result if they have ended, and otherwise puts a request in out.
func (c *comm) submit(self *C.caller, ops []operation.Op, options communicator.SubmitOptions, out *C.uintptr_t) error {
	options.OwnContext, options.Timeout = true, duration(self.timeout)
	started, err := c.runtime.Submit(context.Background(), ops, options)
	if started == nil {
		return err
	}
	s := &submission{Request: started, comm: c, cancel: started.Cancel, onDevice: options.Queueing != nil}
	if operation.Ended(s.Done()) {
		return s.conclude()
	}
	*out = requests.add(&request{done: s.Done(), result: s.conclude, cancel: s.cancel, submission: s})
	return errInProgress
}

// conclude returns the result of operations that have ended, and frees their context.
func (s *submission) conclude() error {
	defer s.cancel()
	err := s.Wait(context.Background())
	if err != nil && s.onDevice && !errors.Is(err, tutti.ErrInvalidArgument) {
		s.comm.noteHold()
	}
	return err
}

// hasRequest reports whether a test holds for any of the communicator's submissions whose request the program has not freed.
func (c *comm) hasRequest(test func(*submission) bool) bool {
	for _, r := range requests.all {
		if r.submission != nil && r.submission.comm == c && test(r.submission) {
			return true
		}
	}
	return false
}
