package reduce

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// A copyKernel copies one or more whole blocks. If nonTemporal is set, dst must be aligned to a cache line.
type copyKernel func(dst, src *byte, size int, nonTemporal bool)

// Copy copies size bytes between buffers that do not overlap. It may use non-temporal stores if nonTemporal is set.
func Copy(dst, src unsafe.Pointer, size int, nonTemporal bool) {
	to, from := unsafe.Slice((*byte)(dst), size), unsafe.Slice((*byte)(src), size)
	// From 2 KiB the runtime copies with REP MOVSB on Intel's processors, where that is slow on lines that another core holds.
	if size < 2048 || kernels.copy == nil {
		copy(to, from)
		return
	}
	if size >= minStringCopy && !nonTemporal {
		copyString(dst, src, size)
		return
	}
	head := copy(to[:-uintptr(dst)%cacheLine], from)
	body := (size - head) &^ (vectorBlock - 1)
	kernels.copy(&to[head], &from[head], body, nonTemporal)
	copy(to[head+body:], from[head+body:])
}

// CopyTwice copies src to two destinations in one pass. It writes dst with non-temporal stores, or not at all if dst is
// src. It writes second with such stores too if bothNonTemporal is set. The job serves only as working space, and must be
// reset.
func (j *Job) CopyTwice(dst, second, src unsafe.Pointer, size int, bothNonTemporal bool) {
	if dst == src || vectorKernels[elem.Uint8][Sum] == nil || uintptr(dst)%cacheLine != 0 {
		Copy(second, src, size, bothNonTemporal)
		if dst != src {
			Copy(dst, src, size, true)
		}
		return
	}
	// The sum of one input is a copy, and a reduction kernel can write two outputs.
	j.Op = Sum
	j.Type = elem.Uint8
	j.Size = size
	j.Inputs = append(j.Inputs, src)
	j.Out, j.SecondOut = dst, second
	j.NonTemporal, j.SecondNonTemporal = true, bothNonTemporal
	j.Run()
	j.Reset()
}

// CopyFetchesLines reports whether a copy of that size reads its destination into the cache, and so gains if that is prefetched.
func CopyFetchesLines(size int) bool { return size < minStringCopy }
