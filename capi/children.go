package main

// #include "core.h"
import "C"

import (
	"context"
	"errors"
	"slices"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/communicator"
)

// derive runs a call from C that makes a child. prepare says how, or why not.
func derive(
	self *C.caller, handle C.uintptr_t, out *C.uintptr_t, config *C.ncclConfig_t, prepare func(*creation) error,
) C.ncclResult_t {
	return produce(self, out, func() error {
		parent, err := comms.get(handle)
		if err != nil {
			return err
		}
		switch state := parent.whyUnusable(); {
		case errors.Is(state, errInProgress):
			return invalid("the communicator is still being made")
		case state != nil && !errors.Is(state, errRevoked):
			return state
		}
		if self.group != 0 && groupOf(self).isEnding(parent) {
			return errFinalized
		}
		return prepare(&creation{location: parent.location, parent: parent, config: config})
	})
}

//export coreSplit
func coreSplit(self *C.caller, handle C.uintptr_t, color, key C.int, out *C.uintptr_t, config *C.ncclConfig_t) C.ncclResult_t {
	return derive(self, handle, out, config, func(n *creation) error {
		if color < C.NCCL_SPLIT_NOCOLOR {
			return invalid("the color is %d", color)
		}
		from := n.parent.runtime
		revoked := n.parent.revoked()
		n.ordered, n.occupies = true, true
		n.run = func(ctx context.Context, o communicator.CreateOptions) (_ *communicator.Communicator, err error) {
			if revoked { // a revoked communicator can run no collective, so a fresh copy of it is split
				from, err = from.Shrink(ctx, nil, o)
				if err != nil {
					return nil, err
				}
				defer from.Close()
			}
			return from.Split(ctx, int(color), int(key), o)
		}
		if color == C.NCCL_SPLIT_NOCOLOR {
			return n.create(self, nil)
		}
		return n.create(self, out)
	})
}

//export coreShrink
func coreShrink(
	self *C.caller, handle C.uintptr_t, excluded *C.int, count C.int, out *C.uintptr_t, config *C.ncclConfig_t, flags C.int,
) C.ncclResult_t {
	return derive(self, handle, out, config, func(n *creation) error {
		if count < 0 || count > 0 && excluded == nil || flags&^C.NCCL_SHRINK_ABORT != 0 {
			return invalid("%d ranks at %p, with flags %d", count, excluded, flags)
		}
		var ranks []int
		for _, rank := range unsafe.Slice(excluded, count) {
			ranks = append(ranks, int(rank))
		}
		var options []tutti.Option
		n.ordered, n.occupies = true, true
		if flags == C.NCCL_SHRINK_ABORT {
			options = append(options, tutti.WithAbort())
		}
		n.run = func(ctx context.Context, o communicator.CreateOptions) (*communicator.Communicator, error) {
			child, err := n.parent.runtime.Shrink(ctx, ranks, withSettings(o, options))
			if err == nil {
				n.parent.noteShrunk(flags == C.NCCL_SHRINK_ABORT)
			}
			return child, err
		}
		return n.create(self, out)
	})
}

//export coreGrow
func coreGrow(
	self *C.caller, handle C.uintptr_t, size C.int, given *C.ncclUniqueId, rank C.int, out *C.uintptr_t, config *C.ncclConfig_t,
) C.ncclResult_t {
	var id bootstrap.ID
	if given != nil {
		id = *idAt(given)
	}
	if handle == 0 {
		return produce(self, out, func() error {
			if given == nil {
				return invalid("the communicator and the ID are both NULL")
			}
			at, options, err := newRankOptions(deviceOf(self))
			if err != nil {
				return err
			}
			join := func(ctx context.Context, o communicator.CreateOptions) (*communicator.Communicator, error) {
				return communicator.Join(ctx, id, int(size), int(rank), withSettings(o, options))
			}
			return (&creation{location: at, config: config, run: join}).create(self, out)
		})
	}
	return derive(self, handle, out, config, func(n *creation) error {
		if rank != -1 {
			return invalid("a member keeps its rank, and gives -1 and not %d", rank)
		}
		n.ordered = true
		n.run = func(ctx context.Context, o communicator.CreateOptions) (*communicator.Communicator, error) {
			return n.parent.runtime.Grow(ctx, id, int(size), o)
		}
		return n.create(self, out)
	})
}

//export coreRepair
func coreRepair(self *C.caller, handle C.uintptr_t, out *C.uintptr_t, config *C.ncclConfig_t) C.ncclResult_t {
	return derive(self, handle, out, config, func(n *creation) error {
		parent := n.parent
		n.occupies = true
		n.run = func(ctx context.Context, o communicator.CreateOptions) (*communicator.Communicator, error) {
			child, err := parent.runtime.Repair(ctx, o)
			if err != nil {
				return nil, err
			}
			kept := child.PreviousRanks()
			evicted := []int{} // not nil, even if it stays empty
			for rank := range parent.runtime.Size() {
				if _, found := slices.BinarySearch(kept, rank); !found {
					evicted = append(evicted, rank)
				}
			}
			parent.mu.Lock()
			defer parent.mu.Unlock()
			parent.evicted = evicted
			return child, nil
		}
		return n.create(self, out)
	})
}
