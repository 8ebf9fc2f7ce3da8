package onesided

import (
	"sync"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// pieceList is what a transfer moves, in order. It travels as it lies in memory.
type pieceList []memory.Piece

const pieceSize = int(unsafe.Sizeof(memory.Piece{}))

// lists keeps the memory of long lists, whose first touch costs more than filling them does.
var lists sync.Pool

const minPooled = 1024

func newList(room int) pieceList {
	if room >= minPooled {
		if l, ok := lists.Get().(*pieceList); ok && cap(*l) >= room {
			return (*l)[:0]
		}
	}
	return make(pieceList, 0, room)
}

func (l pieceList) recycle() {
	if cap(l) >= minPooled {
		lists.Put(&l)
	}
}

// add merges a piece with the last, if they are neighbours on both sides.
func (l *pieceList) add(p memory.Piece) {
	if n := len(*l); n > 0 {
		if last := &(*l)[n-1]; last.Dst+last.Size == p.Dst && last.Src+last.Size == p.Src {
			last.Size += p.Size
			return
		}
	}
	if p.Size > 0 {
		*l = append(*l, p)
	}
}

func (l pieceList) bytes() []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(l))), len(l)*pieceSize)
}

// cursor is a place in a list.
type cursor struct {
	rest   pieceList
	within int // bytes of the first of rest that are behind
	left   int // bytes in all that are not
}

// ahead returns what comes next, up to a number of bytes and of pieces, and its size. That may lie in room.
func (c *cursor) ahead(room *pieceList, bytes, count int) (next pieceList, size int) {
	if c.within == 0 && c.left <= bytes && len(c.rest) <= count {
		return c.rest, c.left
	}
	next = (*room)[:0]
	for i, skip := 0, c.within; i < min(count, len(c.rest)) && size < bytes; i, skip = i+1, 0 {
		p := c.rest[i]
		part := min(p.Size-skip, bytes-size)
		next, size = append(next, memory.Piece{Dst: p.Dst + skip, Src: p.Src + skip, Size: part}), size+part
	}
	*room = next
	return next, size
}

func (c *cursor) advance(bytes int) {
	if c.left -= bytes; c.left == 0 {
		c.rest = nil
	}
	for c.within += bytes; len(c.rest) > 0 && c.within >= c.rest[0].Size; c.rest = c.rest[1:] {
		c.within -= c.rest[0].Size
	}
}

func (c *cursor) atEnd() bool { return c.left == 0 }
