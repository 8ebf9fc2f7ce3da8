package onesided

import (
	"fmt"
	"math"
	"slices"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// blockList is a [transferList] that has an entry for each pair of blocks, whatever the number of layers. It works out the
// pieces of a chunk only when that is about to move, and a GPU needs none.
type blockList struct {
	blockShape
	pairs []memory.BlockPair
}

var pairPool slicePool[memory.BlockPair]

// blockShape says which bytes a pair of blocks stands for. It is a [wire.Message].
type blockShape struct {
	dst, src           Layout
	firstLayer, layers int
	dstStart, srcStart int // where in a block the first byte that moves is
	size               int // how many bytes of a block move
}

func (s *blockShape) Fields(c *wire.Codec) {
	s.dst.fields(c)
	s.src.fields(c)
	for _, number := range [...]*int{&s.firstLayer, &s.layers, &s.dstStart, &s.srcStart, &s.size} {
		wire.Number(c, number)
	}
	_, dstErr := s.dst.within(math.MaxInt)
	_, srcErr := s.src.within(math.MaxInt)
	c.Require(dstErr == nil && srcErr == nil)
	c.Require(s.size > 0 && fits(s.dstStart, s.size, s.dst.BlockSize) && fits(s.srcStart, s.size, s.src.BlockSize))
	c.Require(s.layers > 0 && fits(s.firstLayer, s.layers, min(s.dst.Layers, s.src.Layers)))
}

// rows returns in how many pieces a block moves. A blockList takes only shapes that have one.
func (s *blockShape) rows() int {
	if s.size == s.dst.BlockSize && s.size == s.src.BlockSize {
		return 1
	}
	return max(s.src.Rows, 1)
}

// piece returns the bytes that move between two blocks, in a layer that counts from the first that moves.
func (s *blockShape) piece(layer, dst, src int) memory.Piece {
	return memory.Piece{
		Dst:  s.dst.offset(s.firstLayer+layer, dst) + s.dstStart,
		Src:  s.src.offset(s.firstLayer+layer, src) + s.srcStart,
		Size: s.size,
	}
}

// layoutAt returns the layout of the source, or else of the destination.
func (s *blockShape) layoutAt(source bool) *Layout {
	if source {
		return &s.src
	}
	return &s.dst
}

// blockMajor reports whether more pieces merge if the blocks are taken one by one, with all their layers.
func (s *blockShape) blockMajor() bool {
	return s.layers > 1 && s.dst.blockMajor() && s.src.blockMajor()
}

// bytes returns how many bytes that many pairs move.
func (s *blockShape) bytes(pairs int) int { return pairs * s.layers * s.size }

// whole returns the list in the form that package rma takes.
func (l *blockList) whole() *memory.Blocks {
	grid := func(layout *Layout, start int) memory.Grid {
		return memory.Grid{
			Start: layout.offset(l.firstLayer, 0) + start, LayerStride: layout.LayerStride, BlockStride: layout.BlockStride,
			End: layout.offset(l.firstLayer+l.layers-1, layout.Blocks-1) + layout.BlockSize,
		}
	}
	return &memory.Blocks{Pairs: l.pairs, Layers: l.layers, Size: l.size, Dst: grid(&l.dst, l.dstStart), Src: grid(&l.src, l.srcStart)}
}

func (l *blockList) entries() (all []byte, entrySize int) { return memoryOf(l.pairs) }
func (l *blockList) recycle()                             { pairPool.put(l.pairs) }

func (l *blockList) check(g *Grant, source bool, first, end int) (size int, err error) {
	layout, theirs := l.layoutAt(source), l.layoutAt(!source)
	for _, pair := range l.pairs[first:end] {
		block, their := int(pair.Dst), int(pair.Src)
		if source {
			block, their = their, block
		}
		if their >= theirs.Blocks {
			return 0, fmt.Errorf("%w: block %d of %d", ErrOutOfBounds, their, theirs.Blocks)
		}
		if !g.blocks.has(block) && !g.opensBlock(block) {
			return 0, notOpen(layout.offset(l.firstLayer, block), layout.BlockSize)
		}
	}
	return l.bytes(end - first), nil
}

func (l *blockList) after(at position, bytes int) position {
	within := at.within + bytes
	return position{at.index + within/l.size, within % l.size, at.left - bytes}
}

// chunkAt lists whole blocks, and then cuts off what lies before the position and beyond the bytes.
func (l *blockList) chunkAt(at position, room *pieceList, bytes, count int) (chunk pieceList, size int) {
	blockSize := l.size
	end := at.index + (at.within+bytes+blockSize-1)/blockSize
	chunk = slices.Grow((*room)[:0], min(count, end-at.index))
	next := at.index
	for next < end && len(chunk) < count {
		blocks := min(end-next, count-len(chunk)) // they fit even if none merges
		var added int
		if l.blockMajor() {
			chunk, added = l.addLayers(chunk, next, blocks)
		} else {
			chunk, added = l.addPairs(chunk, next, blocks)
		}
		next += added
	}
	*room = chunk
	size = (next-at.index)*blockSize - at.within
	chunk[0].Dst += at.within
	chunk[0].Src += at.within
	chunk[0].Size -= at.within
	chunk[len(chunk)-1].Size -= max(size-bytes, 0)
	return chunk, min(size, bytes)
}

// addLayers adds up to that many blocks from an index on, as far as they belong to one pair, and returns how many it added.
func (l *blockList) addLayers(chunk pieceList, index, blocks int) (_ pieceList, added int) {
	pair, first := l.pairs[index/l.layers], index%l.layers
	added = min(blocks, l.layers-first)
	for i := range added {
		chunk.add(l.piece(first+i, int(pair.Dst), int(pair.Src)))
	}
	return chunk, added
}

// addPairs adds up to that many blocks from an index on, as far as they lie in one layer, and returns how many it added.
func (l *blockList) addPairs(chunk pieceList, index, blocks int) (_ pieceList, added int) {
	origin, pairs := l.piece(index/len(l.pairs), 0, 0), l.pairs[index%len(l.pairs):]
	pairs = pairs[:min(blocks, len(pairs))]
	dstStride, srcStride := l.dst.BlockStride, l.src.BlockStride
	for _, pair := range pairs {
		chunk.add(memory.Piece{Dst: origin.Dst + int(pair.Dst)*dstStride, Src: origin.Src + int(pair.Src)*srcStride, Size: origin.Size})
	}
	return chunk, len(pairs)
}
