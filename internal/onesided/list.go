package onesided

import (
	"sync"
	"unsafe"
)

// transferList is what a transfer moves, in order: a [pieceList] or a [blockList]. It consists of entries of one size, which
// travel as they lie in memory.
type transferList interface {
	// entries returns the memory of all entries, and the size of one.
	entries() (all []byte, entrySize int)

	// check checks the entries from first up to end against the target's grant, and returns how many bytes they move.
	// Source says that the target is the source.
	check(g *Grant, source bool, first, end int) (size int, err error)

	// chunkAt returns the pieces from a position on, up to that many bytes and pieces, and their size. It moves at
	// least one byte. The result may lie in room, and is then good until room is next used.
	chunkAt(at position, room *pieceList, bytes, count int) (chunk pieceList, size int)

	// after returns the position that lies some bytes after another.
	after(at position, bytes int) position

	// recycle gives the list's memory back for other lists to use. Nothing may refer to it any more.
	recycle()
}

// position is a place in a list.
type position struct {
	index  int // how many pieces or blocks are wholly behind it
	within int // how many bytes of the next one are behind it
	left   int // how many bytes are ahead of it
}

// cursor is a position that moves through a list.
type cursor struct {
	list transferList
	position
}

// nextChunk returns the chunk that lies ahead, as chunkAt does. It does not move the cursor.
func (c *cursor) nextChunk(room *pieceList, bytes, count int) (next pieceList, size int) {
	if c.atEnd() || bytes == 0 {
		return nil, 0
	}
	return c.list.chunkAt(c.position, room, min(bytes, c.left), count)
}

func (c *cursor) advance(bytes int) {
	if bytes == c.left {
		c.position = position{} // which spares a walk over the pieces
		return
	}
	c.position = c.list.after(c.position, bytes)
}

func (c *cursor) atEnd() bool { return c.left == 0 }

// slicePool keeps the memory of long slices, whose first touch costs more than filling them does.
type slicePool[T any] struct{ pool sync.Pool }

// minPooled is the capacity from which a slice is pooled.
const minPooled = 64

// get returns a slice of that length, whose elements may have any values.
func (p *slicePool[T]) get(length int) []T {
	if length >= minPooled {
		if s, ok := p.pool.Get().(*[]T); ok && cap(*s) >= length {
			return (*s)[:length]
		}
	}
	return make([]T, length)
}

func (p *slicePool[T]) put(s []T) {
	if cap(s) >= minPooled {
		p.pool.Put(new(s))
	}
}

// memoryOf returns the memory of a slice, and the size of one element.
func memoryOf[T any](s []T) (all []byte, elementSize int) {
	elementSize = int(unsafe.Sizeof(*new(T)))
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*elementSize), elementSize
}
