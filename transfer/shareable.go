package transfer

import (
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/memory"
)

// Alloc returns zeroed memory outside Go's heap, which an agent on the same host can copy from without staging.
// It lasts until [Free], and leaves nothing behind if the process dies.
func Alloc[E tutti.Element](length int) ([]E, error) {
	if length < 1 || length > 1<<56 {
		return nil, during(invalid("a length of %d", length), "Alloc")
	}
	var element E
	bytes, err := memory.Alloc(length * int(unsafe.Sizeof(element)))
	if err != nil {
		return nil, during(err, "Alloc")
	}
	return unsafe.Slice((*E)(unsafe.Pointer(&bytes[0])), length), nil
}

// Free gives back what [Alloc] returned, once no region lies in it. The caller must not use it again.
func Free[E tutti.Element](s []E) error {
	if !memory.Free(unsafe.Pointer(unsafe.SliceData(s))) {
		return during(invalid("Alloc did not return this, or it is free already"), "Free")
	}
	return nil
}
