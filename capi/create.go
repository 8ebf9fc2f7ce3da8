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
	"github.com/tutti-ccl/tutti/internal/call"
)

// creation is a call that makes a communicator.
type creation struct {
	place
	parent *comm // nil if it has none
	config *C.ncclConfig_t
	// collective says that it has a place among its parent's collectives, and urgent that it waits for none of them.
	collective, urgent bool
	// occupies says that the parent is in progress meanwhile. NCCL has its callers wait on that.
	occupies bool
	// pending is what a call that does not block returns.
	pending error
	run     func(context.Context) (*tutti.Comm, error)
}

// blocks reads the one field of a config that has a meaning here. It lies where it has in every version.
func (n *creation) blocks() (bool, error) {
	blocking := n.parent == nil || n.parent.blocking
	switch config := n.config; {
	case config == nil:
	case config.size < C.size_t(unsafe.Offsetof(config.cgaClusterSize)) || config.magic != C.NCCL_API_MAGIC:
		return false, invalid("the config was not made by NCCL_CONFIG_INITIALIZER")
	case config.blocking == 0 || config.blocking == 1:
		blocking = config.blocking == 1
	case config.blocking != C.NCCL_CONFIG_UNDEF_INT:
		return false, invalid("the config's blocking is %d", config.blocking)
	}
	return blocking, nil
}

// begin starts a creation in the background, and returns once its arguments have been checked.
func (n *creation) begin(self *C.caller) (*comm, error) {
	blocking, err := n.blocks()
	if err != nil {
		return nil, err
	}
	checked, placed := make(chan struct{}), make(chan struct{})
	markChecked, markPlaced := sync.OnceFunc(func() { close(checked) }), sync.OnceFunc(func() { close(placed) })
	ctx, cancel := cancellable(self)
	c := &comm{place: n.place, blocking: blocking, occupies: n.occupies, made: make(chan struct{}), giveUp: cancel}
	turn := n.enlist(c, placed)
	observe := func(stage call.Stage) {
		if stage == call.Placed {
			markPlaced()
			return
		}
		markChecked()
		select {
		case <-turn:
		case <-ctx.Done():
		}
	}
	go func() {
		c.unmade = guarded(func() (err error) {
			c.inner, err = n.run(call.Observe(ctx, observe))
			return err
		})
		cancel()
		close(c.made)
		<-turn // a call that was refused must let nothing past those before it
		markPlaced()
	}()
	select {
	case <-checked:
	case <-c.made:
	}
	if !call.Ended(checked) {
		return nil, c.unmade
	}
	return c, nil
}

// enlist tells the parent of a child. It returns when the child's turn comes.
func (n *creation) enlist(child *comm, placed <-chan struct{}) (turn <-chan struct{}) {
	now := make(chan struct{})
	close(now)
	p, turn := n.parent, now
	if p == nil {
		return turn
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.children = append(slices.DeleteFunc(p.children, func(c *comm) bool { return call.Ended(c.made) }), child)
	if p.placing != nil && !n.urgent {
		turn = p.placing
	}
	if n.collective {
		p.placing = placed
		p.usable.Store(false)
	}
	return turn
}

// create gives a handle at once within a group, or if it is not to block. out is nil if the rank is to get no communicator.
func (n *creation) create(self *C.caller, out *C.uintptr_t) error {
	c, err := n.begin(self)
	if err != nil {
		return err
	}
	var handle C.uintptr_t
	if out != nil { // at once, so that another thread can abort it
		handle = comms.add(c)
		atomic.StoreUintptr((*uintptr)(unsafe.Pointer(out)), uintptr(handle))
	}
	switch {
	case self.depth > 0:
		g := groupOf(self)
		g.created = append(g.created, c)
	case !c.blocking:
		return n.pending
	case c.await() != nil:
		if _, _ = comms.take(handle); out != nil {
			*out = 0
		}
		return c.unmade
	}
	return nil
}
