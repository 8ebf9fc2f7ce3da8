package transfer

import "github.com/tutti-ccl/tutti"

// Alloc returns zeroed memory outside Go's heap, which an agent on the same host can copy from without staging.
// It lasts until [Free], and leaves nothing behind if the process dies. It is the same memory as that of [tutti.Alloc].
func Alloc[E tutti.Element](length int) ([]E, error) { return tutti.Alloc[E](length) }

// Free gives back what [Alloc] returned, once no region lies in it. The caller must not use it again.
func Free[E tutti.Element](s []E) error { return tutti.Free(s) }
