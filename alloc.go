package tutti

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/memory"
)

// Alloc returns zeroed, shareable memory outside Go's heap. If the ranks of a host all pass such memory to a collective,
// they read it in place, with no staging copy. It works wherever ordinary memory does, and ranks may mix the two.
//
// An allocation takes a file descriptor, and each peer maps it on first use. So allocate buffers once, and slice them.
// The memory lasts until [Free], and leaves nothing behind if the process dies.
func Alloc[E Element](length int) ([]E, error) {
	if length < 1 || length > 1<<56 { // the bound keeps the size in bytes from overflowing
		return nil, failure.Invalid("Alloc", fmt.Errorf("a length of %d", length))
	}
	var element E
	bytes, err := memory.Alloc(length * int(unsafe.Sizeof(element)))
	if err != nil {
		return nil, fmt.Errorf("tutti: Alloc: %w", err)
	}
	return unsafe.Slice((*E)(unsafe.Pointer(&bytes[0])), length), nil
}

// Free gives back what [Alloc] returned. Every operation on it must have ended, and the caller must not use it again.
func Free[E Element](s []E) error {
	if !memory.Free(unsafe.Pointer(unsafe.SliceData(s))) {
		return failure.Invalid("Free", errors.New("Alloc did not return this, or it is free already"))
	}
	return nil
}
