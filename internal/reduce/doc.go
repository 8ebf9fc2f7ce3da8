// Package reduce has the CPU kernels that combine and copy elements.
//
// A [Job] combines any number of inputs, element by element, in one pass. The inputs are folded strictly from first to
// last, narrow floats are rounded once at the end, and every NaN becomes the canonical one. There are portable kernels in
// Go, and AVX2 kernels that the program in gen writes. Both give the same bits, so ranks on different processors agree.
//
// A non-temporal store bypasses the cache. The kernels make such stores on request, and [Stores] finds out when that pays.
//
// Of tutti's packages, reduce imports only elem. It starts no goroutine, and a Job or a StorePolicy belongs to one at a time.
package reduce
