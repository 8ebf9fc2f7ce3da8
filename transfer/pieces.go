package transfer

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// pieceList is what a transfer moves, in order. It travels as it lies in memory.
type pieceList []memory.Piece

const pieceSize = int(unsafe.Sizeof(memory.Piece{}))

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

func (l pieceList) size() (total int) {
	for _, p := range l {
		total += p.Size
	}
	return total
}

func (l pieceList) bytes() []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(l))), len(l)*pieceSize)
}

// cursor is a place in a list.
type cursor struct {
	rest   pieceList
	within int // bytes of the first of rest that are behind
	passed int // bytes in all
}

// ahead returns what comes next, up to a number of bytes and of pieces. It reuses room.
func (c *cursor) ahead(room pieceList, bytes, count int) pieceList {
	room = room[:0]
	for i, skip := 0, c.within; i < min(count, len(c.rest)) && bytes > 0; i, skip = i+1, 0 {
		p := c.rest[i]
		size := min(p.Size-skip, bytes)
		room, bytes = append(room, memory.Piece{Dst: p.Dst + skip, Src: p.Src + skip, Size: size}), bytes-size
	}
	return room
}

func (c *cursor) advance(bytes int) {
	c.passed += bytes
	for c.within += bytes; len(c.rest) > 0 && c.within >= c.rest[0].Size; c.rest = c.rest[1:] {
		c.within -= c.rest[0].Size
	}
}

func (c *cursor) atEnd() bool { return len(c.rest) == 0 }
