package main

// #include "core.h"
import "C"

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// coreExit closes what the program has left open. Peers that are still in their last operation would take it for a death.
//
//export coreExit
func coreExit() {
	exiting.Store(true)
	gpu.ExpectExit()
	var closing sync.WaitGroup
	for _, c := range comms.all {
		if operation.Ended(c.created) && c.runtime != nil {
			closing.Go(func() { _ = guarded(c.runtime.Close) })
		}
	}
	closing.Wait()
}

// coreExitBegins is called before the program's exit handlers, if a stream has been held.
//
//export coreExitBegins
func coreExitBegins() { gpu.LimitHolds() }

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
		case c.elastic:
			return misused("the communicator belongs to its elastic group")
		case how == C.FINALIZE:
			return c.afterGroup(self, c.finalize)
		case how == C.REVOKE:
			c.revoke()
			return nil
		case how == C.ABORT:
			_ = c.destroy(handle, true) // the caller has no more use for its errors
			return nil
		}
		return c.afterGroup(self, func(*C.caller) error { return c.destroy(handle, false) })
	})
}

// destroy is ncclCommDestroy, or ncclCommAbort.
func (c *comm) destroy(handle C.uintptr_t, abort bool) error {
	defer settleGPUs()
	defer c.forget(handle) // last, so that another thread can still abort it
	c.cancelCreation()
	if c.await() != nil {
		return nil
	}
	_ = c.retire(errFinalized)
	// With nothing to cut short or let go of, an abort is a close, which lets peers finish what this rank has.
	if abort && (c.hasWork() || c.runtime.Err() != nil) {
		c.runtime.Abort()
	}
	if !abort {
		c.runtime.AwaitReplays(context.Background())
	}
	c.drain()
	return c.runtime.Close()
}

// hasWork reports whether any operation or child is in progress.
func (c *comm) hasWork() bool {
	return c.calls.Load() > 0 || len(c.unfinished()) > 0 || c.hasRequest((*submission).unfinished)
}

// forget ends a communicator's handle, and all that goes with it.
func (c *comm) forget(handle C.uintptr_t) {
	_, _ = comms.take(handle)
	registrations.dropAll(func(r *registration) bool { return r.comm == c })
}

// unfinished returns a channel for the end of each of the operations and children that nobody may be waiting for.
func (c *comm) unfinished() (ends []<-chan struct{}) {
	c.catchUp()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.queued {
		ends = append(ends, s.Done())
	}
	for _, child := range c.children {
		ends = append(ends, child.created)
	}
	return slices.DeleteFunc(ends, operation.Ended)
}

// drain waits for the operations and children that nobody may be waiting for.
func (c *comm) drain() {
	for _, end := range c.unfinished() {
		<-end
	}
}

// finalize refuses further operations, and waits for those that are queued if the communicator blocks.
func (c *comm) finalize(self *C.caller) error {
	if err := c.ready(self); err != nil {
		return err
	}
	c.endSuspension()
	if err := c.retire(errFinalized); err != nil {
		return err
	}
	drained := make(chan struct{})
	c.mu.Lock()
	c.finalizing = drained
	c.mu.Unlock()
	go func() {
		defer close(drained)
		c.runtime.AwaitReplays(context.Background())
		c.drain()
	}()
	if !c.blocking {
		return errInProgress
	}
	return cmp.Or(awaitUntilDeadline(self, drained, "the operations that are queued"), c.failure())
}

// revoke fails the communicator on every rank and leaves it open for its children.
func (c *comm) revoke() {
	c.cancelCreation()
	if c.await() != nil {
		return
	}
	_ = c.retire(errRevoked)
	c.runtime.Revoke()
	c.mu.Lock()
	for _, child := range c.children {
		child.cancelCreation()
	}
	c.mu.Unlock()
	c.drain()
}
