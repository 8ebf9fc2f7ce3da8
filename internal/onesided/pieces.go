package onesided

import (
	"fmt"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// pieceList is a [transferList] that has an entry for each piece.
type pieceList []memory.Piece

var piecePool slicePool[memory.Piece]

// newPieceList returns an empty list with room for that many pieces.
func newPieceList(room int) pieceList { return piecePool.get(room)[:0] }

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

func (l pieceList) size() (bytes int) {
	for _, p := range l {
		bytes += p.Size
	}
	return bytes
}

func (l pieceList) entries() (all []byte, entrySize int) { return memoryOf(l) }
func (l pieceList) recycle()                             { piecePool.put(l) }

func (l pieceList) check(g *Grant, source bool, first, end int) (size int, err error) {
	var open span // the granted span that had the last piece, which most often has the next too
	for _, p := range l[first:end] {
		size += p.Size
		offset := p.Dst
		if source {
			offset = p.Src
		}
		if !open.covers(offset, p.Size) {
			open = g.spanAt(offset)
		}
		if !open.covers(offset, p.Size) {
			return 0, notOpen(offset, p.Size)
		}
	}
	return size, nil
}

func (l pieceList) chunkAt(at position, room *pieceList, bytes, count int) (chunk pieceList, size int) {
	rest := l[at.index:]
	if at.within == 0 && at.left <= bytes && len(rest) <= count {
		return rest, at.left
	}
	chunk = (*room)[:0]
	skip := at.within
	for i := 0; i < min(count, len(rest)) && size < bytes; i++ {
		p := rest[i]
		part := min(p.Size-skip, bytes-size)
		chunk = append(chunk, memory.Piece{Dst: p.Dst + skip, Src: p.Src + skip, Size: part})
		size += part
		skip = 0
	}
	*room = chunk
	return chunk, size
}

func (l pieceList) after(at position, bytes int) position {
	at.left -= bytes
	at.within += bytes
	for at.within >= l[at.index].Size {
		at.within -= l[at.index].Size
		at.index++
	}
	return at
}

// rangePieces checks ranges against the sizes of the two regions, and merges those that are neighbours.
func rangePieces(ranges []memory.Piece, dstSize, srcSize int) (pieceList, error) {
	if len(ranges) > MaxPieces {
		return nil, invalid("%d ranges are more than the limit of %d", len(ranges), MaxPieces)
	}
	pieces := newPieceList(len(ranges))
	for _, r := range ranges {
		if !fits(r.Dst, r.Size, dstSize) || !fits(r.Src, r.Size, srcSize) {
			return nil, fmt.Errorf("%w: %+v, from a region of %d bytes to one of %d", ErrOutOfBounds, r, srcSize, dstSize)
		}
		pieces.add(r)
	}
	return pieces, nil
}

// fits reports whether size bytes at an offset lie within a region of a given size. It cannot overflow.
func fits(offset, size, in int) bool { return offset >= 0 && size >= 0 && size <= in-offset }
