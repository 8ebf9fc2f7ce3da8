package main

// #include "core.h"
import "C"

import (
	"sync"
	"unsafe"

	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/transfer"
)

// allocation is a buffer from ncclMemAlloc.
type allocation struct {
	address unsafe.Pointer
	free    func() error
}

// allocate returns memory on the GPU, or shareable memory where there is none.
func (p location) allocate(size int) (allocation, error) {
	if p.gpu() == nil {
		bytes, err := transfer.Alloc[byte](size)
		return allocation{unsafe.Pointer(unsafe.SliceData(bytes)), func() error { return transfer.Free(bytes) }}, err
	}
	buffer, err := cuda.Alloc[byte](p.device, size)
	return allocation{buffer.Pointer(), func() error { return p.device.Free(buffer) }}, err
}

var allocations sync.Map // by address

//export coreAlloc
func coreAlloc(self *C.caller, out *C.uintptr_t, size C.size_t) C.ncclResult_t {
	return produce(self, out, func() error {
		at, err := locationOf(cuda.Current())
		if err != nil || size == 0 {
			return err
		}
		made, err := at.allocate(int(size))
		if err == nil {
			*out = C.uintptr_t(uintptr(made.address))
			allocations.Store(*out, made)
		}
		return err
	})
}

//export coreFree
func coreFree(self *C.caller, address C.uintptr_t) C.ncclResult_t {
	return serve(self, func() error {
		switch a, known := allocations.LoadAndDelete(address); {
		case known:
			return a.(allocation).free()
		case address != 0:
			return invalid("ncclMemAlloc did not return this, or it is free already")
		}
		return nil
	})
}

// registration is what ncclCommRegister or ncclCommWindowRegister returns.
// It holds no resource: a buffer is mapped when it is first used, and stays so until it is freed.
type registration struct {
	comm *comm
	// Only a window has these.
	buffer C.uintptr_t
	size   C.size_t
}

func (r *registration) isWindow() bool { return r.size > 0 }

var registrations = table[registration]{what: "registration"}

//export coreRegisterBuffer
func coreRegisterBuffer(self *C.caller, handle, buffer C.uintptr_t, size C.size_t, out *C.uintptr_t) C.ncclResult_t {
	return produce(self, out, func() error {
		c, err := comms.get(handle)
		if err == nil && buffer == 0 && size > 0 {
			err = invalid("the buffer is NULL")
		}
		if err == nil {
			*out = registrations.add(&registration{comm: c})
		}
		return err
	})
}

//export coreDeregisterBuffer
func coreDeregisterBuffer(self *C.caller, handle, registered C.uintptr_t) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if registered == 0 {
			return nil
		}
		if r, err := registrations.get(registered); err == nil && r.comm != c {
			return invalid("the registration is another communicator's")
		}
		_, err := registrations.take(registered)
		return err
	})
}

//export coreAllocShareable
func coreAllocShareable(self *C.caller, out *C.uintptr_t, size C.size_t) C.ncclResult_t {
	return produce(self, out, func() error {
		bytes, err := transfer.Alloc[byte](int(size))
		*out = C.uintptr_t(uintptr(unsafe.Pointer(unsafe.SliceData(bytes))))
		return err
	})
}

//export coreFreeShareable
func coreFreeShareable(self *C.caller, memory unsafe.Pointer) C.ncclResult_t {
	return serve(self, func() error { return transfer.Free(unsafe.Slice((*byte)(memory), 0)) })
}
