package main

// #include "core.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/cuda"
)

// comm is what an ncclComm_t stands for. It exists from the call that begins to make it.
type comm struct {
	place
	blocking bool

	made   chan struct{} // closed once the next two are set
	inner  *tutti.Comm   // nil if it could not be made
	unmade error
	giveUp context.CancelFunc

	// usable spares a call the lock. It is set while the communicator is made, in service, and waits for nothing.
	usable atomic.Bool

	mu         sync.Mutex
	ended      error           // why it takes no more operations
	placing    <-chan struct{} // closed when the latest child has had its place among the collectives
	busy       int             // calls in the background that keep it in progress
	queued     []*flight       // that may not have ended
	leftOut    []int           // by a repair
	reductions map[C.ncclRedOp_t]*preMulSum
}

// place is the GPU of a rank, or the host.
type place struct {
	device  *cuda.Device
	ordinal int // -1 for the host
}

func placeOn(ordinal int) (place, error) {
	device, err := cuda.Open(ordinal, cuda.PreferGPU)
	if err == nil && device.Report().Backend != cuda.CUDA {
		ordinal = -1
	}
	return place{device, ordinal}, err
}

var (
	comms = table[comm]{what: "communicator"}

	errRevoked   = misused("the communicator has been revoked")
	errFinalized = misused("the communicator has been finalized")
	exiting      atomic.Bool
)

// await returns once the communicator has been made.
func (c *comm) await() error {
	<-c.made
	return c.unmade
}

// inService returns once an operation can take its place.
func (c *comm) inService() error {
	if c.usable.Load() {
		return nil
	}
	if err := c.await(); err != nil {
		return err
	}
	for {
		c.mu.Lock()
		placing, ended := c.placing, c.ended
		if placing == nil || closed(placing) {
			c.usable.Store(ended == nil)
			c.mu.Unlock()
			return ended
		}
		c.mu.Unlock()
		<-placing
	}
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// retire keeps further operations out, and returns why they were before, if they were.
func (c *comm) retire(why error) (before error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if before = c.ended; before == nil || errors.Is(why, errRevoked) {
		c.ended = why
	}
	c.usable.Store(false)
	return before
}

func (c *comm) revoked() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return errors.Is(c.ended, errRevoked)
}

// occupy keeps the communicator in progress until done is called.
func (c *comm) occupy() (done func()) {
	change := func(by int) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.busy += by
	}
	change(+1)
	return func() { change(-1) }
}

// remember keeps an operation that nobody waits for, so that Finalize and Destroy can.
func (c *comm) remember(f *flight) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.queued) > 0 && closed(c.queued[0].Done()) {
		c.queued[0].cancel()
		c.queued[0], c.queued = nil, c.queued[1:]
	}
	c.queued = append(c.queued, f)
}

func (c *comm) drain() {
	c.mu.Lock()
	queued := slices.Clone(c.queued)
	c.mu.Unlock()
	for _, f := range queued {
		<-f.Done()
		f.cancel()
	}
}

//export coreQuery
func coreQuery(self *C.caller, handle C.uintptr_t, what C.int, answer *C.int) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if answer == nil {
			return errNullOutput
		}
		if err := c.await(); err != nil {
			return err
		}
		*answer = C.int([...]int{C.SIZE: c.inner.Size(), C.RANK: c.inner.Rank(), C.DEVICE: c.ordinal}[what])
		return nil
	})
}

//export coreState
func coreState(self *C.caller, handle C.uintptr_t, state *C.ncclResult_t) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if state == nil {
			return errNullOutput
		}
		*state = tell(self, c.state())
		return nil
	})
}

func (c *comm) state() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case !closed(c.made) || c.busy > 0:
		return errInProgress
	case c.unmade != nil:
		return c.unmade
	case errors.Is(c.ended, errRevoked):
		return nil // it has come to rest, as was asked
	}
	if err := c.inner.Err(); !exiting.Load() { // a watchdog that is still running must not take that for a failure
		return err
	}
	return nil
}

// coreExit closes what the program has left open. Peers that are still in their last operation would take it for a death.
//
//export coreExit
func coreExit() {
	exiting.Store(true)
	var closing sync.WaitGroup
	for _, c := range comms.all {
		if closed(c.made) && c.inner != nil {
			closing.Go(func() { _ = guarded(c.inner.Close) })
		}
	}
	closing.Wait()
}

//export coreEnd
func coreEnd(self *C.caller, handle C.uintptr_t, how C.int) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		switch how {
		case C.FINALIZE:
			return c.finalize()
		case C.REVOKE:
			return c.revoke()
		case C.ABORT:
			if c.giveUp(); c.await() == nil {
				c.inner.Abort()
			}
		}
		// The handle stays until here, so that another thread can still abort it.
		defer func() { _, _ = comms.take(handle) }()
		defer registrations.dropAll(func(r *registration) bool { return r.comm == c })
		if c.await() != nil {
			return nil
		}
		c.retire(errFinalized)
		c.drain()
		return c.inner.Close()
	})
}

func (c *comm) finalize() error {
	if err := cmp.Or(c.await(), c.retire(errFinalized)); err != nil {
		return err
	}
	if c.blocking {
		c.drain()
		return c.inner.Err()
	}
	done := c.occupy()
	go func() {
		defer done()
		c.drain()
	}()
	return errInProgress
}

// revoke fails the communicator on every rank, by an operation whose context has ended, and leaves it open for its children.
func (c *comm) revoke() error {
	if err := c.await(); err != nil {
		return err
	}
	c.retire(errRevoked)
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	_ = c.inner.Do(ended, tutti.Barrier())
	c.drain()
	return nil
}

//export coreAgree
func coreAgree(self *C.caller, handle C.uintptr_t, ok C.int, all *C.int) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if all == nil {
			return errNullOutput
		}
		if err := c.inService(); err != nil && !errors.Is(err, errRevoked) {
			return err
		}
		ctx, cancel := contextOf(self)
		defer cancel()
		agreed, err := c.inner.Agree(ctx, ok != 0)
		if *all = 0; agreed {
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
		if err := c.await(); err != nil {
			return err
		}
		failed := c.failedRanks()
		*count = C.int(len(failed))
		putRanks(ranks, failed)
		return nil
	})
}

func (c *comm) failedRanks() []int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.leftOut != nil {
		return c.leftOut
	}
	err := c.inner.Err()
	if wait, ok := errors.AsType[*tutti.WaitError](err); ok && len(wait.Absent) > 0 {
		return wait.Absent
	}
	if peer, ok := errors.AsType[*tutti.PeerError](err); ok {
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
		if err := c.await(); err != nil {
			return err
		}
		putRanks(ranks, c.inner.PreviousRanks())
		return nil
	})
}

func putRanks(into *C.int, ranks []int) {
	for i, rank := range ranks {
		unsafe.Slice(into, len(ranks))[i] = C.int(rank)
	}
}
