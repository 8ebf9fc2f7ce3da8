package reduce

import (
	"fmt"
	"testing"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

var benchmarkSizes = []int{1 << 10, 8 << 10, 32 << 10, 1 << 20, 16 << 20}

// touched returns memory that starts at a cache line and has its pages.
func touched(b *testing.B, size int) unsafe.Pointer {
	memory := guarded(b, size)
	for i := range memory {
		memory[i] = 0x3c
	}
	return pointer(memory)
}

func BenchmarkSum(b *testing.B) {
	for _, typ := range []elem.Type{elem.Float32, elem.BFloat16, elem.Float16} {
		for _, inputs := range []int{2, 4, 8} {
			for _, stores := range []string{"cached", "twice", "streamed", "streamedTwice"} {
				for _, size := range benchmarkSizes {
					b.Run(fmt.Sprintf("%v/inputs=%d/%s/bytes=%d", typ, inputs, stores, size), func(b *testing.B) {
						job := Job{Op: Sum, Type: typ, Size: size, Out: touched(b, size)}
						for range inputs {
							job.Inputs = append(job.Inputs, touched(b, size))
						}
						if stores == "twice" || stores == "streamedTwice" {
							job.SecondOut = touched(b, size)
						}
						job.NonTemporal, job.SecondNonTemporal = stores == "streamed" || stores == "streamedTwice", stores == "streamedTwice"
						benchmarkEachSet(b, size, job.Run)
					})
				}
			}
		}
	}
}

func BenchmarkCopy(b *testing.B) {
	for _, nonTemporal := range []bool{false, true} {
		for _, size := range benchmarkSizes {
			b.Run(fmt.Sprintf("nonTemporal=%v/bytes=%d", nonTemporal, size), func(b *testing.B) {
				dst, src := touched(b, size), touched(b, size)
				benchmarkEachSet(b, size, func() { Copy(dst, src, size, nonTemporal) })
			})
		}
	}
}

func benchmarkEachSet(b *testing.B, size int, run func()) {
	for _, set := range kernelSets {
		b.Run(set.name, func(b *testing.B) {
			useUntilEnd(b, set)
			b.SetBytes(int64(size))
			for b.Loop() {
				run()
			}
		})
	}
}
