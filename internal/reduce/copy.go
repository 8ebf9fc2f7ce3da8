package reduce

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// copyBlock is what one turn of the vector loop copies.
const copyBlock = 128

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

// CopyTwice copies to dst past the cache, unless that is src, and in the same pass to echo. It uses the job only as room.
func (j *Job) CopyTwice(dst, echo, src unsafe.Pointer, size int, streamEcho bool) {
	if dst == src || vectorCopy == nil || uintptr(dst)%32 != 0 {
		if Copy(echo, src, size, streamEcho); dst != src {
			Copy(dst, src, size, true)
		}
		return
	}
	j.Op, j.Type, j.Size, j.Inputs = Sum, elem.Uint8, size, append(j.Inputs, src)
	j.Out, j.SecondOut, j.NonTemporal, j.SecondNonTemporal = dst, echo, true, streamEcho
	j.Run()
	j.Reset()
}
