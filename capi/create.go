package main

// #include "core.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/call"
)

// creation is a call that makes a communicator.
type creation struct {
	place
	parent *comm // nil if it has none
	config *C.ncclConfig_t
	// collective says that it has a place among its parent's collectives.
	collective bool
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
	reached := [...]func(){call.Checked: sync.OnceFunc(func() { close(checked) }), call.Placed: sync.OnceFunc(func() { close(placed) })}
	ctx, cancel := cancellable(self)
	c := &comm{place: n.place, blocking: blocking, made: make(chan struct{}), giveUp: cancel}
	if p := n.parent; n.collective {
		p.mu.Lock()
		p.placing = placed
		p.usable.Store(false)
		p.mu.Unlock()
	}
	go func() {
		defer cancel()
		defer close(c.made)
		defer reached[call.Placed]()
		c.unmade = guarded(func() (err error) {
			c.inner, err = n.run(call.Observe(ctx, func(stage call.Stage) { reached[stage]() }))
			return err
		})
	}()
	select {
	case <-checked:
	case <-c.made:
	}
	if !closed(checked) {
		return nil, c.unmade
	}
	return c, nil
}

// create gives a handle at once within a group, or if it is not to block. out is nil if the rank is to get no communicator.
func (n *creation) create(self *C.caller, out *C.uintptr_t) error {
	c, err := n.begin(self)
	if err != nil {
		return err
	}
	switch {
	case self.depth > 0:
		g := groupOf(self)
		g.created = append(g.created, c)
	case c.blocking:
		if err := c.await(); err != nil {
			return err
		}
	default:
		err = n.pending
	}
	if out != nil {
		*out = comms.add(c)
	}
	return err
}

func idAt(id *C.ncclUniqueId) *tutti.ID { return (*tutti.ID)(unsafe.Pointer(id)) }

// setting returns where a new rank of the calling thread is, and its options.
func setting(ordinal int) (place, []tutti.Option, error) {
	options, err := environment()
	if err != nil {
		return place{}, nil, err
	}
	at, err := placeOn(ordinal)
	return at, append(options, cuda.WithDevice(at.device)), err
}

//export coreNewID
func coreNewID(self *C.caller, id *C.ncclUniqueId) C.ncclResult_t {
	return serve(self, func() error {
		options, err := environment()
		switch {
		case id == nil:
			return errNullOutput
		case err != nil:
		case getenv("NCCL_COMM_ID") != "":
			*idAt(id) = tutti.ID{} // ranks meet there, whatever ID they give
		default:
			*idAt(id), err = tutti.NewID(options...)
		}
		return err
	})
}

//export coreGrowID
func coreGrowID(self *C.caller, handle C.uintptr_t, id *C.ncclUniqueId) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) (err error) {
		switch {
		case id == nil:
			return errNullOutput
		case getenv("NCCL_COMM_ID") != "":
			return misused("a communicator cannot make an ID while NCCL_COMM_ID is set")
		case c.await() != nil:
			return c.unmade
		}
		*idAt(id), err = c.inner.GrowID()
		return err
	})
}

// coreInit takes the first of the IDs: one rendezvous serves any size.
//
//export coreInit
func coreInit(self *C.caller, out *C.uintptr_t, size, rank, idCount C.int, ids *C.ncclUniqueId, config *C.ncclConfig_t) C.ncclResult_t {
	return produce(self, out, func() error {
		if size < 1 || rank < 0 || rank >= size || ids == nil || idCount < 1 || idCount > size {
			return invalid("rank %d of %d, with %d IDs at %p", rank, size, idCount, ids)
		}
		at, options, err := setting(cuda.Current())
		if err != nil {
			return err
		}
		id, address := *idAt(ids), getenv("NCCL_COMM_ID")
		n := creation{place: at, config: config, pending: errInProgress, run: func(ctx context.Context) (*tutti.Comm, error) {
			if address != "" {
				return tutti.InitFromEnv(ctx, append(options, fixedMeeting(address, int(size), int(rank))...)...)
			}
			return tutti.Init(ctx, id, int(size), int(rank), options...)
		}}
		return n.create(self, out)
	})
}

//export coreInitFromEnv
func coreInitFromEnv(self *C.caller, out *C.uintptr_t, config *C.ncclConfig_t) C.ncclResult_t {
	return produce(self, out, func() error {
		at, options, err := setting(cuda.Current())
		if err != nil {
			return err
		}
		run := func(ctx context.Context) (*tutti.Comm, error) { return tutti.InitFromEnv(ctx, options...) }
		return (&creation{place: at, config: config, pending: errInProgress, run: run}).create(self, out)
	})
}

//export coreInitAll
func coreInitAll(self *C.caller, out *C.uintptr_t, size C.int, devices *C.int) C.ncclResult_t {
	return serve(self, func() error {
		switch {
		case out == nil:
			return errNullOutput
		case size < 1 || size > algo.MaxRanks:
			return invalid("a size of %d", size)
		}
		handles := unsafe.Slice(out, size)
		clear(handles)
		made, err := initAll(self, int(size), devices)
		for _, c := range made {
			if err != nil {
				c.giveUp()
			}
			err = cmp.Or(err, c.await())
		}
		for rank, c := range made {
			if err == nil {
				handles[rank] = comms.add(c)
			} else if c.inner != nil {
				c.inner.Abort()
			}
		}
		return err
	})
}

func initAll(self *C.caller, size int, devices *C.int) (made []*comm, err error) {
	var id tutti.ID
	for rank := range size {
		ordinal := rank
		if devices != nil {
			ordinal = int(unsafe.Slice(devices, size)[rank])
		}
		if gpus := cuda.Count(); gpus > 0 && ordinal >= gpus {
			return made, invalid("there is no GPU %d", ordinal)
		}
		at, options, err := setting(ordinal)
		if err == nil && rank == 0 {
			id, err = tutti.NewID(options...)
		}
		if err != nil {
			return made, err
		}
		c, err := (&creation{place: at, run: func(ctx context.Context) (*tutti.Comm, error) { return tutti.Init(ctx, id, size, rank, options...) }}).begin(self)
		if err != nil {
			return made, err
		}
		made = append(made, c)
	}
	return made, nil
}

// derive runs a call from C that makes a child. prepare says how, or why not.
func derive(self *C.caller, handle C.uintptr_t, out *C.uintptr_t, config *C.ncclConfig_t, prepare func(*creation) error) C.ncclResult_t {
	return produce(self, out, func() error {
		parent, err := comms.get(handle)
		if err != nil {
			return err
		}
		if err := parent.inService(); err != nil && !errors.Is(err, errRevoked) {
			return err
		}
		return prepare(&creation{place: parent.place, parent: parent, config: config})
	})
}

//export coreSplit
func coreSplit(self *C.caller, handle C.uintptr_t, color, key C.int, out *C.uintptr_t, config *C.ncclConfig_t) C.ncclResult_t {
	return derive(self, handle, out, config, func(n *creation) error {
		if color < C.NCCL_SPLIT_NOCOLOR {
			return invalid("the color is %d", color)
		}
		from, revoked := n.parent.inner, n.parent.revoked()
		n.collective, n.run = true, func(ctx context.Context) (_ *tutti.Comm, err error) {
			defer n.parent.occupy()() // NCCL has its callers wait on the parent
			if revoked {              // it can exchange nothing, so a sound copy of it does
				if from, err = from.Shrink(ctx, nil); err != nil {
					return nil, err
				}
				defer from.Close()
			}
			return from.Split(ctx, int(color), int(key))
		}
		if color == C.NCCL_SPLIT_NOCOLOR {
			return n.create(self, nil)
		}
		return n.create(self, out)
	})
}

//export coreShrink
func coreShrink(self *C.caller, handle C.uintptr_t, excluded *C.int, count C.int, out *C.uintptr_t, config *C.ncclConfig_t, flags C.int) C.ncclResult_t {
	return derive(self, handle, out, config, func(n *creation) error {
		if count < 0 || count > 0 && excluded == nil || flags&^C.NCCL_SHRINK_ABORT != 0 {
			return invalid("%d ranks at %p, with flags %d", count, excluded, flags)
		}
		var ranks []int
		for _, rank := range unsafe.Slice(excluded, count) {
			ranks = append(ranks, int(rank))
		}
		var options []tutti.Option
		if flags == C.NCCL_SHRINK_ABORT {
			options = append(options, tutti.WithAbort())
		}
		n.run = func(ctx context.Context) (*tutti.Comm, error) { return n.parent.inner.Shrink(ctx, ranks, options...) }
		return n.create(self, out)
	})
}

//export coreGrow
func coreGrow(self *C.caller, handle C.uintptr_t, size C.int, given *C.ncclUniqueId, rank C.int, out *C.uintptr_t, config *C.ncclConfig_t) C.ncclResult_t {
	var id tutti.ID
	if given != nil {
		id = *idAt(given)
	}
	if handle == 0 {
		return produce(self, out, func() error {
			if given == nil {
				return invalid("the communicator and the ID are both NULL")
			}
			at, options, err := setting(cuda.Current())
			if err != nil {
				return err
			}
			join := func(ctx context.Context) (*tutti.Comm, error) {
				return tutti.Join(ctx, id, int(size), int(rank), options...)
			}
			return (&creation{place: at, config: config, run: join}).create(self, out)
		})
	}
	return derive(self, handle, out, config, func(n *creation) error {
		if rank != -1 {
			return invalid("a member keeps its rank, and gives -1 and not %d", rank)
		}
		n.collective, n.run = true, func(ctx context.Context) (*tutti.Comm, error) { return n.parent.inner.Grow(ctx, id, int(size)) }
		return n.create(self, out)
	})
}

//export coreRepair
func coreRepair(self *C.caller, handle C.uintptr_t, out *C.uintptr_t, config *C.ncclConfig_t) C.ncclResult_t {
	return derive(self, handle, out, config, func(n *creation) error {
		parent := n.parent
		n.run = func(ctx context.Context) (*tutti.Comm, error) {
			child, err := parent.inner.Repair(ctx)
			if err != nil {
				return nil, err
			}
			kept, leftOut := child.PreviousRanks(), []int{}
			for rank := range parent.inner.Size() {
				if _, found := slices.BinarySearch(kept, rank); !found {
					leftOut = append(leftOut, rank)
				}
			}
			parent.mu.Lock()
			defer parent.mu.Unlock()
			parent.leftOut = leftOut
			return child, nil
		}
		return n.create(self, out)
	})
}
