package main

// #include "core.h"
import "C"

import (
	"errors"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/failure"
)

//export coreAgree
func coreAgree(self *C.caller, handle C.uintptr_t, ok C.int, all *C.int) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if all == nil {
			return errNullOutput
		}
		if err := c.awaitUsable(self); err != nil && !errors.Is(err, errRevoked) {
			return err
		}
		ctx, cancel := contextOf(self)
		defer cancel()
		agreed, err := c.runtime.Agree(ctx, ok != 0)
		*all = 0
		if agreed {
			*all = 1
		}
		return err
	})
}

//export coreFailedRanks
func coreFailedRanks(self *C.caller, handle C.uintptr_t, ranks, count *C.int) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if ranks == nil || count == nil {
			return errNullOutput
		}
		if err := c.ready(self); err != nil {
			return err
		}
		failed := c.failedRanks()
		*count = C.int(len(failed))
		putRanks(ranks, failed)
		return nil
	})
}

// failedRanks returns the ranks that a repair has evicted, or else those that the failure names.
func (c *comm) failedRanks() []int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.evicted != nil {
		return c.evicted
	}
	err := c.runtime.Err()
	if wait, ok := errors.AsType[*failure.WaitError](err); ok && len(wait.Absent) > 0 {
		return wait.Absent
	}
	if peer, ok := errors.AsType[*failure.PeerError](err); ok {
		return []int{peer.Rank}
	}
	return nil
}

//export corePreviousRanks
func corePreviousRanks(self *C.caller, handle C.uintptr_t, ranks *C.int) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if ranks == nil {
			return errNullOutput
		}
		if err := c.ready(self); err != nil {
			return err
		}
		putRanks(ranks, c.runtime.PreviousRanks())
		return nil
	})
}

func putRanks(into *C.int, ranks []int) {
	for i, rank := range ranks {
		unsafe.Slice(into, len(ranks))[i] = C.int(rank)
	}
}
