package main

// #include "core.h"
import "C"

import (
	"cmp"
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/call"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// coreExit closes what the program has left open. Peers that are still in their last operation would take it for a death.
//
//export coreExit
func coreExit() {
	exiting.Store(true)
	gpu.ExpectExit()
	var closing sync.WaitGroup
	for _, c := range comms.all {
		if call.Ended(c.made) && c.inner != nil {
			closing.Go(func() { _ = guarded(c.inner.Close) })
		}
	}
	closing.Wait()
}

// coreAbortAndExit is an abort by a thread that will end the process next.
//
//export coreAbortAndExit
func coreAbortAndExit(self *C.caller, handle C.uintptr_t) C.ncclResult_t {
	gpu.ExpectExit()
	return coreEnd(self, handle, C.ABORT)
}

//export coreEnd
func coreEnd(self *C.caller, handle C.uintptr_t, how C.int) C.ncclResult_t {
	if handle == 0 { // as free does, and as NCCL does
		return C.ncclSuccess
	}
	return with(self, &comms, handle, func(c *comm) error {
		switch {
		case c.lent:
			return misused("the communicator belongs to its elastic group")
		case how == C.FINALIZE:
			return c.finalize(self)
		case how == C.REVOKE:
			return c.revoke()
		}
		defer settleGPUs()
		// The handle stays until here, so that another thread can still abort it.
		defer func() { _, _ = comms.take(handle) }()
		defer registrations.dropAll(func(r *registration) bool { return r.comm == c })
		if c.giveUp(); c.await() != nil {
			return nil
		}
		c.wake()
		_ = c.retire(errFinalized)
		// With nothing to cut short, an abort is a close, which lets peers finish what this rank has.
		if how == C.ABORT && (c.calls.Load() > 0 || len(c.unfinished()) > 0 || c.inner.Err() != nil) {
			c.inner.Abort()
		}
		c.drain()
		if err := c.inner.Close(); how != C.ABORT {
			return err
		}
		return nil
	})
}

// unfinished returns the ends of the operations and children that nobody may be waiting for.
func (c *comm) unfinished() (ends []<-chan struct{}) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, f := range c.queued {
		ends = append(ends, f.Done())
	}
	for _, child := range c.children {
		ends = append(ends, child.made)
	}
	return slices.DeleteFunc(ends, call.Ended)
}

func (c *comm) drain() {
	for _, end := range c.unfinished() {
		<-end
	}
}

func (c *comm) finalize(self *C.caller) error {
	if err := c.ready(self); err != nil {
		return err
	}
	c.wake()
	if err := c.retire(errFinalized); err != nil {
		return err
	}
	drained := make(chan struct{})
	c.mu.Lock()
	c.finalizing = drained
	c.mu.Unlock()
	go func() {
		defer close(drained)
		c.drain()
	}()
	if !c.blocking {
		return errInProgress
	}
	return cmp.Or(patiently(self, drained, "the operations that are queued"), c.inner.Err())
}

// revoke fails the communicator on every rank and leaves it open for its children.
func (c *comm) revoke() error {
	if c.giveUp(); c.await() != nil {
		return nil
	}
	_ = c.retire(errRevoked)
	c.inner.Revoke()
	c.mu.Lock()
	for _, child := range c.children {
		child.giveUp()
	}
	c.mu.Unlock()
	c.drain()
	return nil
}
