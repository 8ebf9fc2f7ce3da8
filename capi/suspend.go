package main

// #include "core.h"
import "C"

import (
	"errors"
	"fmt"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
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
		spares, err := c.releaseMemory(self)
		c.suspended.Store(&spares)
		if err != nil {
			c.endSuspension()
		}
		return err
	})
}

func (c *comm) releaseMemory(self *C.caller) (gpu.BounceSizes, error) {
	for _, end := range c.unfinished() {
		if err := awaitUntilDeadline(self, end, "the operations that are queued"); err != nil {
			return nil, err
		}
	}
	if err := c.runtime.Err(); err != nil || c.gpu() == nil {
		return nil, err
	}
	ctx, cancel := contextOf(self)
	defer cancel()
	return c.gpu().Suspend(ctx, c.reasonToStop(ctx))
}

//export coreResume
func coreResume(self *C.caller, handle C.uintptr_t) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		spares := c.suspended.Load()
		if spares == nil {
			return misused("the communicator is not suspended")
		}
		if device := c.gpu(); device != nil {
			if err := device.Resume(*spares); err != nil {
				return fmt.Errorf("%w: %w", failure.ErrGPU, err)
			}
		}
		c.endSuspension()
		return nil
	})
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
		var spare, kept int
		if device := c.gpu(); device != nil {
			spare, kept = device.Usage()
		}
		spares := c.suspended.Load()
		if spares != nil { // as in NCCL, the figures stay those from before
			spare = spares.Bytes()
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
			if spares != nil {
				*value = 1
			}
		default:
			return invalid("there is no statistic %d", stat)
		}
		return nil
	})
}
