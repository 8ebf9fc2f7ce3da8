// Package reduce has the CPU kernels that combine and copy elements.
//
// A [Job] combines any number of inputs, element by element, in one pass. The inputs are folded strictly from first to
// last, narrow floats are rounded once at the end, and every NaN becomes the canonical one. There are portable kernels in
// Go, and kernels for AVX2, AVX-512 and NEON that the programs in gen write. All give the same bits, so ranks on different
// processors agree.
//
// A non-temporal store bypasses the cache. The amd64 kernels make such stores on request, and [Stores] finds out when that pays.
//
// Of tutti's packages, reduce imports only elem and sys. It starts no goroutine, and a Job or a StorePolicy belongs to one at a time.
package reduce
