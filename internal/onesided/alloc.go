package onesided

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// Alloc returns zeroed, shareable memory for length elements. A peer on the same host maps it, and copies from it directly.
func Alloc(length, elementSize int) (unsafe.Pointer, error) {
	if length < 1 || length > 1<<56 { // the bound keeps the size in bytes from overflowing
		return nil, inCall(invalid("a length of %d", length), "Alloc")
	}
	bytes, err := memory.Alloc(length * elementSize)
	if err != nil {
		return nil, inCall(err, "Alloc")
	}
	return unsafe.Pointer(&bytes[0]), nil
}

// Free gives back what [Alloc] returned. The memory is unmapped once no region lies in it.
func Free(data unsafe.Pointer) error {
	if !memory.Free(data) {
		return inCall(invalid("Alloc did not return this, or it is free already"), "Free")
	}
	return nil
}
