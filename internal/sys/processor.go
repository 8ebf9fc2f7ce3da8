package sys

import "unsafe"

// The functions without a body are in processor_*.s.

// Relax tells the processor that the caller is spinning.
func Relax()

// PrefetchForWrite prefetches memory for a write that is to come, which starts to take its lines from the caches of other cores.
//
//go:noescape
func PrefetchForWrite(at unsafe.Pointer, size int)

func isIntel() bool
