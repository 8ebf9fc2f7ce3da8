package main

// #include "core.h"
import "C"

import (
	"errors"
	"fmt"

	"github.com/tutti-ccl/tutti/internal/failure"
)

var errSuspended = misused("the communicator is suspended: call ncclCommResume")

//export coreSuspend
func coreSuspend(self *C.caller, handle C.uintptr_t, flags C.int) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if err := c.ready(self); err != nil || flags&C.NCCL_SUSPEND_MEM == 0 {
			return err
		}
		if err := c.runtime.Err(); err != nil {
			return err
		}
		if err := c.retire(errSuspended); err != nil {
			return err
		}
		released, _ := c.gpuMemory()
		c.suspended.Store(&released)
		err := c.releaseMemory(self)
		if err != nil {
			_ = c.resumeGPU(false) // which allocates nothing, and so cannot fail
			c.endSuspension()
		}
		return err
	})
}

// gpuMemory returns the bytes that a suspension would release, and those that it would keep.
func (c *comm) gpuMemory() (releasable, kept int) {
	if c.gpu() == nil {
		return 0, 0
	}
	return c.runtime.GPU().Usage()
}

func (c *comm) releaseMemory(self *C.caller) error {
	for _, end := range c.unfinished() {
		if err := awaitUntilDeadline(self, end, "the operations that are queued"); err != nil {
			return err
		}
	}
	if err := c.runtime.Err(); err != nil || c.gpu() == nil {
		return err
	}
	ctx, cancel := contextOf(self)
	defer cancel()
	return c.runtime.GPU().Suspend(ctx, c.reasonToStop(ctx))
}

//export coreResume
func coreResume(self *C.caller, handle C.uintptr_t) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		released := c.suspended.Load()
		if released == nil {
			return misused("the communicator is not suspended")
		}
		if err := c.resumeGPU(*released > 0); err != nil {
			return fmt.Errorf("%w: %w", failure.ErrGPU, err)
		}
		c.endSuspension()
		return nil
	})
}

func (c *comm) resumeGPU(allocates bool) error {
	if c.gpu() == nil {
		return nil
	}
	return c.runtime.GPU().Resume(allocates)
}

// endSuspension puts a communicator that is suspended back in service.
func (c *comm) endSuspension() {
	c.suspended.Store(nil)
	c.mu.Lock()
	defer c.mu.Unlock()
	if errors.Is(c.ended, errSuspended) {
		c.ended = nil
	}
}

//export coreMemStats
func coreMemStats(self *C.caller, handle C.uintptr_t, stat C.ncclCommMemStat_t, value *C.uint64_t) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if value == nil {
			return errNullOutput
		}
		if err := c.ready(self); err != nil {
			return err
		}
		spare, kept := c.gpuMemory()
		released := c.suspended.Load()
		if released != nil { // as in NCCL, the figures stay those from before
			spare = *released
		}
		switch stat {
		case C.ncclStatGpuMemSuspend:
			*value = C.uint64_t(spare)
		case C.ncclStatGpuMemPersist:
			*value = C.uint64_t(kept)
		case C.ncclStatGpuMemTotal:
			*value = C.uint64_t(spare + kept)
		case C.ncclStatGpuMemSuspended:
			*value = 0
			if released != nil {
				*value = 1
			}
		default:
			return invalid("there is no statistic %d", stat)
		}
		return nil
	})
}
