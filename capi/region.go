package main

// #include "core.h"
import "C"

import (
	"sync"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/transfer"
)

// region is what a tuttiRegion_t stands for.
type region struct {
	*transfer.Region
	agent  *agent
	grants handleSet
}

var regions = table[region]{what: "region"}

// handleSet is the handles that end with an agent or a region. It spares a search of the whole table for them.
type handleSet struct {
	mu      sync.Mutex
	handles map[C.uintptr_t]struct{}
}

func (s *handleSet) add(handle C.uintptr_t) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.handles == nil {
		s.handles = make(map[C.uintptr_t]struct{})
	}
	s.handles[handle] = struct{}{}
}

func (s *handleSet) remove(handle C.uintptr_t) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.handles, handle)
}

func (s *handleSet) takeAll() map[C.uintptr_t]struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := s.handles
	s.handles = nil
	return all
}

// bufferAt returns a view of bytes on the host, or on whichever GPU has them.
func bufferAt(memory unsafe.Pointer, size int) (tutti.Buffer, error) {
	ordinal, onDevice := cuda.OrdinalOf(memory)
	if !onDevice {
		return tutti.BufferAt[byte](memory, size), nil
	}
	device, err := cuda.Open(ordinal, cuda.RequireGPU)
	if err != nil {
		return tutti.Buffer{}, err
	}
	return cuda.Wrap[byte](device, memory, size)
}

// coreRegister registers a buffer for each layer if byLayer is set, and otherwise one for all.
//
//export coreRegister
func coreRegister(
	self *C.caller, out *C.uintptr_t, agent C.uintptr_t, name *C.char,
	addresses *unsafe.Pointer, count, size C.size_t, access C.int, layout *C.tuttiCacheLayout_t, byLayer C.int,
) C.ncclResult_t {
	return produce(self, out, func() error {
		a, err := agents.get(agent)
		switch {
		case err != nil:
			return err
		case addresses == nil || layout == nil:
			return invalid("the list of buffers, or the layout, is NULL")
		case count > transfer.MaxBuffers || count != 1 && byLayer == 0:
			return invalid("%d buffers, where a region takes one, or up to %d as layers", uint64(count), transfer.MaxBuffers)
		}
		buffers := make([]tutti.Buffer, count)
		for i, address := range unsafe.Slice(addresses, count) {
			if buffers[i], err = bufferAt(address, int(size)); err != nil {
				return err
			}
		}
		var r *transfer.Region
		if byLayer != 0 {
			r, err = a.RegisterLayers(C.GoString(name), buffers, transfer.Access(access), layoutAt(layout))
		} else {
			r, err = a.RegisterCache(C.GoString(name), buffers[0], transfer.Access(access), layoutAt(layout))
		}
		if err == nil {
			*out = regions.add(&region{Region: r, agent: a})
			a.regions.add(*out)
		}
		return err
	})
}

//export coreRegionHandle
func coreRegionHandle(self *C.caller, handle C.uintptr_t, into *C.tuttiHandle_t) C.ncclResult_t {
	return with(self, &regions, handle, func(r *region) error {
		if into == nil {
			return errNullOutput
		}
		putHandle(into, r.Handle())
		return nil
	})
}

//export coreRevoke
func coreRevoke(self *C.caller, handle C.uintptr_t) C.ncclResult_t {
	return with(self, &regions, handle, func(r *region) error {
		r.Revoke()
		return nil
	})
}

//export coreDeregister
func coreDeregister(self *C.caller, handle C.uintptr_t) C.ncclResult_t {
	return with(self, &regions, handle, func(r *region) error {
		r.Deregister()
		dropRegion(handle)
		return nil
	})
}

// dropRegion destroys the handles of a region and of its grants.
func dropRegion(handle C.uintptr_t) {
	r, err := regions.take(handle)
	if err != nil {
		return // another thread has done it
	}
	r.agent.regions.remove(handle)
	for g := range r.grants.takeAll() {
		_, _ = grants.take(g)
	}
}
