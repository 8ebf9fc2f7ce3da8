package gpu

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/memory"
)

// ErrInvalid marks the errors that are the caller's fault, and not the driver's.
var ErrInvalid = errors.New("bad device memory")

// Of returns the device that a view's memory is on, or nil for the host.
func Of(v memory.View) *Device { return devices.all[v.Device].Load() }

// AddressOf returns the address at which a view starts.
func AddressOf(v memory.View) Pointer { return Pointer(uintptr(v.Data)) }

// View returns a view of this device's memory.
func (d *Device) View(at Pointer, length int, typ elem.Type) memory.View {
	return memory.View{Data: *(*unsafe.Pointer)(unsafe.Pointer(&at)), Length: length, Type: typ, Device: d.number}
}

// Locate checks that a view lies in one live allocation on this device, and returns that allocation.
// An empty view needs none.
func (d *Device) Locate(v memory.View) (a Allocation, err error) {
	switch {
	case !v.Valid():
		return a, fmt.Errorf("%w: %d elements at %p", ErrInvalid, v.Length, v.Data)
	case v.Length == 0:
		return a, nil
	case Of(v) != d:
		return a, fmt.Errorf("%w: the buffer at %p is not on GPU %d", ErrInvalid, v.Data, d.self.Ordinal)
	}
	if a, err = d.driver.Locate(AddressOf(v)); err != nil {
		return a, fmt.Errorf("%w: %p: %w", ErrInvalid, v.Data, err)
	}
	if room := a.Size - int(AddressOf(v)-a.Base); v.Size() > room {
		return a, fmt.Errorf("%w: %d bytes at %p, where the allocation has only %d more", ErrInvalid, v.Size(), v.Data, room)
	}
	return a, nil
}

// Alloc allocates device memory that peers can always map.
func (d *Device) Alloc(size int) (Pointer, error) {
	at, err := d.driver.Alloc(max(size, devicePage))
	if err != nil {
		return at, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.allocated[at] = true
	return at, nil
}

// Free frees what Alloc returned. It waits for every stream.
func (d *Device) Free(at Pointer) error {
	d.mu.Lock()
	known := d.allocated[at]
	delete(d.allocated, at)
	d.mu.Unlock()
	if !known {
		return fmt.Errorf("%w: Alloc did not return %#x, or it is free already", ErrInvalid, at)
	}
	return d.driver.Free(at)
}

// IsPinned reports whether an address is in host memory that CUDA has pinned.
// Copies and kernels on a stream may still be using such memory.
func (d *Device) IsPinned(at Pointer) bool { return d.driver.IsPinned(at) }

// Register makes host memory accessible to the GPU, and returns its address there.
// It blocks while another thread holds the driver's lock.
func (d *Device) Register(b []byte) (Pointer, error) { return d.driver.Register(b) }

// Unregister undoes Register. It waits for every stream, so call it through Defer.
func (d *Device) Unregister(b []byte) { d.driver.Unregister(b) }

// TryRegister calls register, a function that uses Register, unless a stream may be waiting for a peer and the call
// could therefore block. It returns the result of the latest such call that did run on this device, which is the
// best available prediction for one that did not.
func (d *Device) TryRegister(register func() error) error {
	d.ifNoPeerWait(func() { d.registerErr.Store(new(register())) })
	if latest := d.registerErr.Load(); latest != nil {
		return *latest
	}
	return nil
}
