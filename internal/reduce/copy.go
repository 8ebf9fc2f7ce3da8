package reduce

import "unsafe"

// copyBlock is a cache line for each of four lanes.
const copyBlock = 256

// vectorCopy copies a multiple of copyBlock bytes. If stream is set, dst is
// aligned to a cache line and is written past the cache.
var vectorCopy func(dst, src *byte, size int, stream bool)

// Copy copies size bytes between buffers that do not overlap. Stream is as in Job.
func Copy(dst, src unsafe.Pointer, size int, stream bool) {
	to, from := unsafe.Slice((*byte)(dst), size), unsafe.Slice((*byte)(src), size)
	// From 2 KiB the runtime copies with REP MOVSB, which is slow on lines that another core holds.
	if size < 2048 || vectorCopy == nil {
		copy(to, from)
		return
	}
	head := copy(to[:-uintptr(dst)%64], from)
	body := (size - head) &^ (copyBlock - 1)
	vectorCopy(&to[head], &from[head], body, stream)
	copy(to[head+body:], from[head+body:])
}
