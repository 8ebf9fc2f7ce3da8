package main

// #include "core.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// comm is what an ncclComm_t stands for. It exists from the call that begins to make it.
type comm struct {
	place
	blocking bool
	occupies bool // its parent, until it has been made
	lent     bool // by an elastic group, which will end it

	group C.uintptr_t // the handle of the group at whose end it is made, or 0

	made   chan struct{}              // closed once the next two are set
	inner  *communicator.Communicator // nil if it could not be made
	unmade error
	giveUp context.CancelFunc

	// usable spares a call the lock. It is set while the communicator is made and in service.
	usable atomic.Bool
	calls  atomic.Int32 // that are blocked in an operation

	givenBack atomic.Pointer[gpu.Spares] // by ncclCommSuspend; nil unless it is suspended

	mu         sync.Mutex
	ended      error           // why it takes no more operations
	finalizing <-chan struct{} // closed when what was queued has ended
	children   []*comm         // that may not have been made
	queued     []*submission   // that may not have ended
	leftOut    []int           // by a repair
	mayHold    bool            // an operation on a stream has failed, and is no longer among those queued
	handled    bool            // a Shrink has dealt with its failure, and no operation has been called since
	reductions map[C.ncclRedOp_t]*preMulSum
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

// patiently waits for something, until the thread's deadline.
func patiently(self *C.caller, done <-chan struct{}, what string) error {
	if done == nil || operation.Ended(done) {
		return nil
	}
	ctx, cancel := contextOf(self)
	defer cancel()
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("%w while waiting for %s", ctx.Err(), what)
	}
}

// ready is await for a call that has a deadline.
func (c *comm) ready(self *C.caller) error {
	if c.group != 0 && c.group == self.group {
		return invalid("the communicator is made only when its group ends: use it after ncclGroupEnd")
	}
	if err := patiently(self, c.made, "the communicator to be made"); err != nil {
		return err
	}
	return c.unmade
}

// inService returns once an operation can take its place.
func (c *comm) inService(self *C.caller) error {
	if c.usable.Load() {
		return nil
	}
	err := c.ready(self)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.usable.Store(c.ended == nil)
	return c.ended
}

// explain gives an operation's error the cause that package tutti cannot know.
func (c *comm) explain(err error) error {
	if err != nil && c.revoked() {
		return errRevoked
	}
	return err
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

// remember keeps an operation that nobody waits for, so that Finalize and Destroy can.
func (c *comm) remember(f *submission) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.queued) > 0 && operation.Ended(c.queued[0].Done()) {
		c.mayHold = c.mayHold || c.queued[0].failedOnAStream()
		c.queued[0].cancel()
		c.queued[0], c.queued = nil, c.queued[1:]
	}
	c.queued = append(c.queued, f)
	c.handled = false
}

// noteOperation has a failure show in the communicator's state again, even if a Shrink has dealt with it.
func (c *comm) noteOperation() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.handled = false
}

// noteHold records that an operation on a stream has failed.
func (c *comm) noteHold() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.mayHold = true
}

// noteShrunk stops a failure from showing in the communicator's state, once a Shrink has left it behind. PyTorch
// takes the parent's state for the Shrink's result. If a stream is still held, the failure must go on showing.
func (c *comm) noteShrunk(aborted bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	holds := !aborted && (c.mayHold || slices.ContainsFunc(c.queued, (*submission).failedOnAStream) || c.hasRequest((*submission).failedOnAStream))
	c.handled = !holds && c.inner.Err() != nil
}

// failure returns the communicator's failure, unless a Shrink has dealt with it.
func (c *comm) failure() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.handled {
		return nil
	}
	return c.inner.Err()
}

// reasonToStop returns what tells a wait for the GPU to give up.
func (c *comm) reasonToStop(ctx context.Context) func() error {
	return func() error { return cmp.Or(ctx.Err(), c.inner.Err()) }
}

//export coreQuery
func coreQuery(self *C.caller, handle C.uintptr_t, what C.int, answer *C.int) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if answer == nil {
			return errNullOutput
		}
		if err := c.ready(self); err != nil {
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

func occupying(child *comm) bool { return child.occupies && !operation.Ended(child.made) }

// standing says why the communicator takes no operations, if it takes none.
func (c *comm) standing() error {
	if !operation.Ended(c.made) {
		return errInProgress
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return cmp.Or(c.unmade, c.ended)
}

// busy reports whether a call on the communicator is going on in the background. The caller holds mu.
func (c *comm) busy() bool {
	return c.finalizing != nil && !operation.Ended(c.finalizing) || slices.ContainsFunc(c.children, occupying)
}

func (c *comm) state() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case !operation.Ended(c.made) || !c.blocking && c.busy():
		return errInProgress
	case c.unmade != nil:
		return c.unmade
	case errors.Is(c.ended, errRevoked) || c.handled:
		return nil // it has come to rest, as was asked
	}
	if err := c.inner.Err(); !exiting.Load() { // a watchdog that is still running must not take that for a failure
		return err
	}
	return nil
}
