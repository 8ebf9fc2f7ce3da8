package main

// #include "core.h"
import "C"

import (
	"cmp"
	"context"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/topo"
)

func idAt(id *C.ncclUniqueId) *bootstrap.ID { return (*bootstrap.ID)(unsafe.Pointer(id)) }

// newRankOptions returns the location and the options of a new rank on a GPU, or on the host.
func newRankOptions(ordinal int) (location, []tutti.Option, error) {
	options, err := environment()
	if err != nil {
		return location{}, nil, err
	}
	at, err := locationOf(ordinal)
	return at, append(options, cuda.WithDevice(at.device)), err
}

//export coreNewID
func coreNewID(self *C.caller, id *C.ncclUniqueId) C.ncclResult_t {
	return serve(self, func() error {
		options, err := environment()
		address := ncclVariable("NCCL_COMM_ID")
		switch {
		case id == nil:
			return errNullOutput
		case err != nil:
		case address != "":
			*idAt(id), err = newAddressID(address, options)
		default:
			*idAt(id), err = communicator.NewID(withSettings(communicator.CreateOptions{}, options))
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
		case ncclVariable("NCCL_COMM_ID") != "":
			return misused("a communicator cannot make an ID while NCCL_COMM_ID is set")
		}
		if err := c.ready(self); err != nil {
			return err
		}
		*idAt(id), err = c.runtime.GrowID()
		return err
	})
}

// coreInit takes the first of the IDs: one rendezvous serves any size.
//
//export coreInit
func coreInit(
	self *C.caller, out *C.uintptr_t, size, rank, idCount C.int, ids *C.ncclUniqueId, config *C.ncclConfig_t,
) C.ncclResult_t {
	return produce(self, out, func() error {
		if size < 1 || rank < 0 || rank >= size || ids == nil || idCount < 1 || idCount > size {
			return invalid("rank %d of %d, with %d IDs at %p", rank, size, idCount, ids)
		}
		at, options, err := newRankOptions(deviceOf(self))
		if err != nil {
			return err
		}
		run, err := initRankCall{id: *idAt(ids), size: int(size), rank: int(rank), options: options}.prepare()
		if err != nil {
			return err
		}
		n := creation{location: at, config: config, pending: errInProgress, run: run}
		return n.create(self, out)
	})
}

//export coreInitFromEnv
func coreInitFromEnv(self *C.caller, out *C.uintptr_t, config *C.ncclConfig_t) C.ncclResult_t {
	return produce(self, out, func() error {
		at, options, err := newRankOptions(deviceOf(self))
		if err != nil {
			return err
		}
		run := func(ctx context.Context, o communicator.CreateOptions) (*communicator.Communicator, error) {
			return communicator.InitFromEnv(ctx, withSettings(o, options))
		}
		return (&creation{location: at, config: config, pending: errInProgress, run: run}).create(self, out)
	})
}

//export coreInitAll
func coreInitAll(self *C.caller, out *C.uintptr_t, size C.int, devices *C.int) C.ncclResult_t {
	return serve(self, func() error {
		switch {
		case out == nil:
			return errNullOutput
		case size < 1 || size > topo.MaxRanks:
			return invalid("a size of %d", size)
		}
		handles := unsafe.Slice(out, size)
		clear(handles)
		made, err := initAll(self, int(size), devices)
		for _, c := range made {
			if err != nil {
				c.cancelCreation()
			}
			err = cmp.Or(err, c.await())
		}
		for rank, c := range made {
			if err == nil {
				handles[rank] = comms.add(c)
			} else if c.runtime != nil {
				c.runtime.Abort()
			}
		}
		if err != nil {
			settleGPUs()
		}
		return err
	})
}

// initAll begins to make every rank of a communicator. It returns those that it has begun, even with an error.
func initAll(self *C.caller, size int, devices *C.int) (made []*comm, err error) {
	var id bootstrap.ID
	for rank := range size {
		ordinal := rank
		if devices != nil {
			ordinal = int(unsafe.Slice(devices, size)[rank])
		}
		if gpus := cuda.Count(); ordinal < 0 || gpus > 0 && ordinal >= gpus {
			return made, invalid("there is no GPU %d", ordinal)
		}
		at, options, err := newRankOptions(ordinal)
		if err == nil && rank == 0 {
			id, err = communicator.NewID(withSettings(communicator.CreateOptions{}, options))
		}
		if err != nil {
			return made, err
		}
		run := func(ctx context.Context, o communicator.CreateOptions) (*communicator.Communicator, error) {
			return communicator.Init(ctx, id, size, rank, withSettings(o, options))
		}
		c, err := (&creation{location: at, run: run}).begin(self)
		if err != nil {
			return made, err
		}
		made = append(made, c)
	}
	return made, nil
}
