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

// cpuFamily returns the family of an amd64 processor, and 0 on any other.
func cpuFamily() int

// IsZen5 reports whether the processor is an AMD Zen 5. No other maker has a family of that number.
func IsZen5() bool { return cpuFamily() == 0x1a }
