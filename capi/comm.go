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
	"github.com/tutti-ccl/tutti/internal/operation"
)

// comm is what an ncclComm_t stands for. It exists from the call that
// begins to make it, so that another thread can abort that call.
type comm struct {
	// These are set before the program gets the handle.
	location
	blocking bool
	occupies bool        // a parent that does not block is in progress until this has been made
	elastic  bool        // it belongs to an elastic group, which will end it
	group    C.uintptr_t // the handle of the group at whose end it is made, or 0

	cancelCreation context.CancelFunc
	created        chan struct{}              // the creation's goroutine closes it once it has set the next two
	runtime        *communicator.Communicator // nil if it could not be made
	createErr      error

	// usable spares a call the lock. It is set, under mu, while the communicator has been made and takes operations.
	usable    atomic.Bool
	calls     atomic.Int32        // counts the calls from C that are blocked in an operation
	suspended atomic.Pointer[int] // the bytes of GPU memory that ncclCommSuspend released; nil unless it is suspended

	mu         sync.Mutex      // guards the rest
	ended      error           // why it takes no more operations
	finalizing <-chan struct{} // closed when what was queued before ncclCommFinalize has ended
	children   []*comm         // those that may still be in the making
	queued     []*submission   // those that nobody waits for, and that may not have ended
	evicted    []int           // the ranks that a repair left out; nil until there has been one
	mayHold    bool            // an operation on a stream has failed, and has been dropped from queued
	handled    bool            // a Shrink has dealt with the failure, and no operation has been called since
	reductions map[C.ncclRedOp_t]*preMulSum
}

var (
	comms = table[comm]{what: "communicator"}

	errRevoked   = misused("the communicator has been revoked")
	errFinalized = misused("the communicator has been finalized")
	exiting      atomic.Bool // coreExit sets it
)

// await returns once the communicator has been made.
func (c *comm) await() error {
	<-c.created
	return c.createErr
}

// awaitUntilDeadline waits for done, unless that is nil, until the thread's deadline.
func awaitUntilDeadline(self *C.caller, done <-chan struct{}, what string) error {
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
	if err := awaitUntilDeadline(self, c.created, "the communicator to be made"); err != nil {
		return err
	}
	return c.createErr
}

// awaitUsable waits until the communicator has been made, and returns an error if it takes no operations.
func (c *comm) awaitUsable(self *C.caller) error {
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

// explain gives an operation's error the cause that the runtime cannot know: a call of ncclCommRevoke.
func (c *comm) explain(err error) error {
	if err != nil && c.revoked() {
		return errRevoked
	}
	return err
}

// retire refuses further operations with an error. It returns the error with which they were refused before, if any.
func (c *comm) retire(why error) (before error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before = c.ended
	if before == nil || errors.Is(why, errRevoked) {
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
func (c *comm) remember(s *submission) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.queued) > 0 && operation.Ended(c.queued[0].Done()) {
		c.mayHold = c.mayHold || c.queued[0].failedOnAStream()
		c.queued[0].cancel()
		c.queued[0] = nil
		c.queued = c.queued[1:]
	}
	c.queued = append(c.queued, s)
	c.handled = false
}

// catchUp makes the submissions show all that the GPU has been given, and all that it has finished.
func (c *comm) catchUp() {
	if launched := c.runtime.CatchUp(); launched != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.queued = append(c.queued, &submission{Request: launched, comm: c, cancel: func() {}, onDevice: true})
	}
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
	c.catchUp()
	c.mu.Lock()
	defer c.mu.Unlock()
	failed := (*submission).failedOnAStream
	holds := !aborted && (c.mayHold || slices.ContainsFunc(c.queued, failed) || c.hasRequest(failed))
	c.handled = !holds && c.runtime.Err() != nil
}

// failure returns the communicator's failure, unless a Shrink has dealt with it.
func (c *comm) failure() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.handled {
		return nil
	}
	return c.runtime.Err()
}

// reasonToStop returns what tells a wait for the GPU to give up.
func (c *comm) reasonToStop(ctx context.Context) func() error {
	return func() error { return cmp.Or(ctx.Err(), c.runtime.Err()) }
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
		*answer = C.int([...]int{C.SIZE: c.runtime.Size(), C.RANK: c.runtime.Rank(), C.DEVICE: c.ordinal}[what])
		return nil
	})
}

//export coreIdentity
func coreIdentity(self *C.caller, handle C.uintptr_t, identity *C.uint64_t) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if err := c.ready(self); err != nil {
			return err
		}
		*identity = C.uint64_t(c.runtime.Hash())
		return nil
	})
}

//export coreState
func coreState(self *C.caller, handle C.uintptr_t, state *C.ncclResult_t) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if state == nil {
			return errNullOutput
		}
		*state = reportError(self, c.state())
		return nil
	})
}

// occupying reports whether a child keeps its parent in progress.
func occupying(child *comm) bool { return child.occupies && !operation.Ended(child.created) }

// whyUnusable says why the communicator takes no operations, if it takes none.
func (c *comm) whyUnusable() error {
	if !operation.Ended(c.created) {
		return errInProgress
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return cmp.Or(c.createErr, c.ended)
}

// busy reports whether a call on the communicator is going on in the background. The caller holds mu.
func (c *comm) busy() bool {
	return c.finalizing != nil && !operation.Ended(c.finalizing) || slices.ContainsFunc(c.children, occupying)
}

// state returns what ncclCommGetAsyncError reports.
func (c *comm) state() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case !operation.Ended(c.created) || !c.blocking && c.busy():
		return errInProgress
	case c.createErr != nil:
		return c.createErr
	case errors.Is(c.ended, errRevoked) || c.handled:
		return nil // the failure is one that the program asked for, or has dealt with
	}
	err := c.runtime.Err()
	if exiting.Load() { // coreExit has closed it, which a watchdog that is still running must not take for a failure
		return nil
	}
	return err
}
