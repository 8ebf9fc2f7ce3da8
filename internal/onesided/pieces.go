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

// minPooled is the capacity, in pieces, from which a list is pooled.
const minPooled = 1024

func newList(room int) pieceList {
	if room >= minPooled {
		if l, ok := lists.Get().(*pieceList); ok && cap(*l) >= room {
			return (*l)[:0]
		}
	}
	return make(pieceList, 0, room)
}

// recycle gives a list's memory back for newList to use. Nothing may refer to it any more.
func (l pieceList) recycle() {
	if cap(l) >= minPooled {
		lists.Put(&l)
	}
}

// add appends a piece. It merges the piece with the last one if they are neighbours in both regions, and drops it if
// it is empty.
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
	rest   pieceList // the pieces that are not wholly behind it
	within int       // how many bytes of the first of those are behind it
	left   int       // how many bytes are ahead of it
}

// nextChunk returns the next chunk, of at most that many bytes and pieces, and its size. It does not move the cursor. The
// result may lie in room, and is then good until room is next used.
func (c *cursor) nextChunk(room *pieceList, bytes, count int) (next pieceList, size int) {
	if c.within == 0 && c.left <= bytes && len(c.rest) <= count {
		return c.rest, c.left
	}
	next = (*room)[:0]
	skip := c.within
	for i := 0; i < min(count, len(c.rest)) && size < bytes; i++ {
		p := c.rest[i]
		part := min(p.Size-skip, bytes-size)
		next = append(next, memory.Piece{Dst: p.Dst + skip, Src: p.Src + skip, Size: part})
		size += part
		skip = 0
	}
	*room = next
	return next, size
}

func (c *cursor) advance(bytes int) {
	c.left -= bytes
	if c.left == 0 {
		c.rest = nil // which spares a walk over the pieces
	}
	c.within += bytes
	for len(c.rest) > 0 && c.within >= c.rest[0].Size {
		c.within -= c.rest[0].Size
		c.rest = c.rest[1:]
	}
}

func (c *cursor) atEnd() bool { return c.left == 0 }
