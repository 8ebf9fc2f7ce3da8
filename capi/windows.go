package main

// #include "core.h"
import "C"

import (
	"log/slog"
	"sync"
)

// A window is a registration that remembers its buffer. Operations need no window, so registering one involves no other rank.

// windowTag is set in a window's handle. NCCL's handle is an address on the GPU, which kernels that use its device API read.
// No address has this bit, so such a kernel faults, and cannot take other memory for a window.
const windowTag = 1 << 62

// windowOf returns the registration that a window's handle stands for.
func windowOf(handle C.uintptr_t) (*registration, error) {
	if handle == 0 {
		return nil, invalid("the window is NULL")
	}
	w, err := registrations.get(handle ^ windowTag)
	if err != nil || !w.isWindow() {
		return nil, invalid("the window has been deregistered, or never was one")
	}
	return w, nil
}

// window is windowOf for a call that also names the window's communicator.
func (c *comm) window(handle C.uintptr_t) (*registration, error) {
	w, err := windowOf(handle)
	if err == nil && w.comm != c {
		return nil, invalid("the window is another communicator's")
	}
	return w, err
}

//export coreRegisterWindow
func coreRegisterWindow(self *C.caller, handle, buffer C.uintptr_t, size C.size_t, out *C.uintptr_t) C.ncclResult_t {
	return produce(self, out, func() error {
		c, err := comms.get(handle)
		if err != nil {
			return err
		}
		if buffer == 0 || size == 0 {
			return invalid("a window of %d bytes at %#x", size, buffer)
		}
		*out = registrations.add(&registration{comm: c, buffer: buffer, size: size}) | windowTag
		return nil
	})
}

//export coreDeregisterWindow
func coreDeregisterWindow(self *C.caller, handle, window C.uintptr_t) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if window == 0 {
			return nil
		}
		if _, err := c.window(window); err != nil {
			return err
		}
		_, err := registrations.take(window ^ windowTag)
		return err
	})
}

//export coreWindowBuffer
func coreWindowBuffer(self *C.caller, handle, window C.uintptr_t, out *C.uintptr_t) C.ncclResult_t {
	return produce(self, out, func() error {
		c, err := comms.get(handle)
		if err != nil {
			return err
		}
		w, err := c.window(window)
		if err == nil {
			*out = w.buffer
		}
		return err
	})
}

// address returns where a byte of this rank's window is.
func (r *registration) address(offset C.size_t) (C.uintptr_t, error) {
	if offset >= r.size {
		return 0, invalid("offset %d is outside the window of %d bytes", offset, r.size)
	}
	return r.buffer + C.uintptr_t(offset), nil
}

var warnOfPeerAddress = sync.OnceFunc(func() {
	slog.Warn("tutti: a peer's window has no address here: collectives on symmetric memory work, " +
		"but a kernel that reads or writes a peer's buffer will fail with an illegal address")
})

// corePeerAddress gives NULL for any other rank, as NCCL does for one that is out of reach.
// PyTorch asks for every rank's address even if it will use only collectives, so an error would stop programs that work.
//
//export corePeerAddress
func corePeerAddress(self *C.caller, window C.uintptr_t, offset C.size_t, peer C.int, out *C.uintptr_t) C.ncclResult_t {
	return produce(self, out, func() error {
		w, err := windowOf(window)
		if err != nil {
			return err
		}
		if err := w.comm.ready(self); err != nil {
			return err
		}
		switch c := w.comm.runtime; {
		case peer < 0 || int(peer) >= c.Size():
			return invalid("peer %d is not from 0 to %d", peer, c.Size()-1)
		case int(peer) != c.Rank():
			warnOfPeerAddress()
			return nil
		}
		*out, err = w.address(offset)
		return err
	})
}

//export coreLSAAddress
func coreLSAAddress(self *C.caller, window C.uintptr_t, offset C.size_t, lsaRank C.int, out *C.uintptr_t) C.ncclResult_t {
	return produce(self, out, func() error {
		w, err := windowOf(window)
		if err != nil {
			return err
		}
		if lsaRank != 0 {
			return invalid("there is no LSA rank %d: each rank is alone in its LSA team", lsaRank)
		}
		*out, err = w.address(offset)
		return err
	})
}

// coreMulticastAddress gives NULL, as NCCL does on a machine without multicast.
//
//export coreMulticastAddress
func coreMulticastAddress(self *C.caller, window C.uintptr_t, out *C.uintptr_t) C.ncclResult_t {
	return produce(self, out, func() error {
		_, err := windowOf(window)
		return err
	})
}
