package transfer

import (
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/onesided"
)

// Alloc returns zeroed memory outside Go's heap, which an agent on the same host can copy from without staging.
// It lasts until [Free], and leaves nothing behind if the process dies.
func Alloc[E tutti.Element](length int) ([]E, error) {
	var element E
	data, err := onesided.Alloc(length, int(unsafe.Sizeof(element)))
	if err != nil {
		return nil, err
	}
	return unsafe.Slice((*E)(data), length), nil
}

// Free gives back what [Alloc] returned, once no region lies in it. The caller must not use it again.
func Free[E tutti.Element](s []E) error { return onesided.Free(unsafe.Pointer(unsafe.SliceData(s))) }
