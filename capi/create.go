package main

// #include "core.h"
import "C"

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/settings"
)

// creation is a call that makes a communicator. It runs on a goroutine of its own, which stops once
// the arguments have been checked, until the call is started or dropped. In a group that is at the group's end.
type creation struct {
	location
	parent *comm // nil if it has none
	config *C.ncclConfig_t
	// ordered says that the call takes a place among its parent's calls.
	ordered bool
	// occupies says that a parent that does not block is in progress meanwhile. NCCL has its callers wait on that.
	occupies bool
	// pending is what the call returns if it does not wait: errInProgress or nil.
	pending error
	run     createFunc

	// check sets these.
	comm     *comm
	waits    bool          // the call, or its group's end, returns only when the communicator has been made
	released chan struct{} // closed when the call is started or dropped
	dropped  bool          // set before released is closed
	placed   chan struct{} // closed when it has its place among its parent's calls

	// create sets these.
	handle C.uintptr_t
	out    *C.uintptr_t // where the program has the handle, or nil if the rank is to get no communicator
}

// createFunc is a call of package communicator that makes a communicator. The options hold the callbacks for its stages.
type createFunc func(context.Context, communicator.CreateOptions) (*communicator.Communicator, error)

// withSettings returns o with some settings.
func withSettings(o communicator.CreateOptions, options []tutti.Option) communicator.CreateOptions {
	for _, option := range options {
		o.Settings = append(o.Settings, settings.Option(option))
	}
	return o
}

var errDropped = misused("the communicator was not made, because another call of its group failed")

// check returns once the arguments have been checked. Unless it fails, start or drop must follow.
func (n *creation) check(self *C.caller) error {
	blocking, err := n.settleBlocking()
	if err != nil {
		return err
	}
	ctx, cancel := cancellable(self)
	c := &comm{
		location: n.location, blocking: blocking, occupies: n.occupies,
		created: make(chan struct{}), cancelCreation: cancel,
	}
	checked := make(chan struct{})
	n.comm = c
	n.released = make(chan struct{})
	n.placed = make(chan struct{})
	markPlaced := sync.OnceFunc(func() { close(n.placed) })
	hold := sync.OnceValue(func() error {
		close(checked)
		return n.awaitRelease(ctx)
	})
	options := communicator.CreateOptions{OnValidated: hold, OnPlaced: markPlaced}
	go func() {
		defer close(c.created)
		defer cancel()
		c.createErr = guarded(func() (err error) {
			c.runtime, err = n.run(ctx, options)
			return err
		})
		if c.createErr != nil {
			settleGPUs()
		}
	}()
	select {
	case <-checked:
	case <-c.created:
	}
	if !operation.Ended(checked) {
		return c.createErr
	}
	return nil
}

// awaitRelease lets a call whose context has ended go on, so that it fails on its peers too.
func (n *creation) awaitRelease(ctx context.Context) error {
	select {
	case <-n.released:
	case <-ctx.Done():
		return nil
	}
	if n.dropped {
		return errDropped
	}
	return nil
}

// start lets the call go on. The parent's later calls cannot overtake it once this has returned, which waits for no peer.
func (n *creation) start() {
	if n.parent != nil {
		n.parent.adopt(n.comm)
	}
	close(n.released)
	if !n.ordered {
		return
	}
	select {
	case <-n.placed:
	case <-n.comm.created:
	}
}

// drop ends the call with no effect on its parent or its peers.
func (n *creation) drop() {
	n.dropped = true
	close(n.released)
	_ = n.finish() // the caller has the reason
}

// finish waits for a call of a group. A Split or Shrink that has failed leaves no handle. Any other leaves one that holds
// nothing but the error: NCCL does not write it after its call, so the place where the program had it may be gone.
func (n *creation) finish() error {
	err := n.comm.await()
	if err != nil && n.occupies {
		n.revokeHandle()
	}
	return err
}

// revokeHandle destroys the handle of a call that has failed, and clears the program's copy unless the program has changed it.
func (n *creation) revokeHandle() {
	if n.out == nil {
		return
	}
	_, _ = comms.take(n.handle) // another thread may have aborted it
	atomic.CompareAndSwapUintptr((*uintptr)(unsafe.Pointer(n.out)), uintptr(n.handle), 0)
}

// adopt tells a communicator of a child that is being made of it.
func (c *comm) adopt(child *comm) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.children = append(slices.DeleteFunc(c.children, func(c *comm) bool { return operation.Ended(c.created) }), child)
}

// begin starts a creation in the background, whether or not the thread is in a group.
func (n *creation) begin(self *C.caller) (*comm, error) {
	err := n.check(self)
	if err != nil {
		return nil, err
	}
	n.start()
	return n.comm, nil
}

// create gives the handle at once, so that another thread can abort the call. out is nil if the rank is to get no communicator.
func (n *creation) create(self *C.caller, out *C.uintptr_t) error {
	err := n.check(self)
	if err != nil {
		return err
	}
	if self.depth > 0 {
		g := groupOf(self)
		g.steps = append(g.steps, step{creation: n})
		n.comm.group = self.group
	}
	if out != nil {
		n.out = out
		n.handle = comms.add(n.comm)
		atomic.StoreUintptr((*uintptr)(unsafe.Pointer(out)), uintptr(n.handle))
	}
	if self.depth > 0 {
		return nil
	}
	n.start()
	if !n.waits {
		return n.pending
	}
	err = n.comm.await()
	if err != nil {
		n.revokeHandle()
	}
	return err
}
