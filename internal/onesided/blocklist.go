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

// blockShape says which bytes the pairs of a blockList stand for. It is a [wire.Message].
type blockShape struct {
	dst, src           Layout
	firstLayer, layers int
}

func (s *blockShape) Fields(c *wire.Codec) {
	s.dst.fields(c)
	s.src.fields(c)
	wire.Number(c, &s.firstLayer)
	wire.Number(c, &s.layers)
	_, dstErr := s.dst.within(math.MaxInt)
	_, srcErr := s.src.within(math.MaxInt)
	c.Require(dstErr == nil && srcErr == nil && s.dst.BlockSize == s.src.BlockSize)
	c.Require(s.layers > 0 && fits(s.firstLayer, s.layers, min(s.dst.Layers, s.src.Layers)))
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

// size returns how many bytes that many pairs move.
func (s *blockShape) size(pairs int) int { return pairs * s.layers * s.src.BlockSize }

// whole returns the list in the form that package rma takes.
func (l *blockList) whole() *memory.Blocks {
	grid := func(layout *Layout) memory.Grid {
		return memory.Grid{
			Start: layout.offset(l.firstLayer, 0), LayerStride: layout.LayerStride, BlockStride: layout.BlockStride,
			End: layout.offset(l.firstLayer+l.layers-1, layout.Blocks-1) + layout.BlockSize,
		}
	}
	return &memory.Blocks{Pairs: l.pairs, Layers: l.layers, Size: l.src.BlockSize, Dst: grid(&l.dst), Src: grid(&l.src)}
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
	return l.size(end - first), nil
}

func (l *blockList) after(at position, bytes int) position {
	within := at.within + bytes
	return position{at.index + within/l.src.BlockSize, within % l.src.BlockSize, at.left - bytes}
}

// chunkAt lists whole blocks, and then cuts off what lies before the position and beyond the bytes.
func (l *blockList) chunkAt(at position, room *pieceList, bytes, count int) (chunk pieceList, size int) {
	blockSize := l.src.BlockSize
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
		layer := l.firstLayer + first + i
		chunk.add(memory.Piece{
			Dst: l.dst.offset(layer, int(pair.Dst)), Src: l.src.offset(layer, int(pair.Src)), Size: l.src.BlockSize,
		})
	}
	return chunk, added
}

// addPairs adds up to that many blocks from an index on, as far as they lie in one layer, and returns how many it added.
func (l *blockList) addPairs(chunk pieceList, index, blocks int) (_ pieceList, added int) {
	layer, pairs := l.firstLayer+index/len(l.pairs), l.pairs[index%len(l.pairs):]
	pairs = pairs[:min(blocks, len(pairs))]
	dst, src := l.dst.offset(layer, 0), l.src.offset(layer, 0)
	dstStride, srcStride, size := l.dst.BlockStride, l.src.BlockStride, l.src.BlockSize
	for _, pair := range pairs {
		chunk.add(memory.Piece{Dst: dst + int(pair.Dst)*dstStride, Src: src + int(pair.Src)*srcStride, Size: size})
	}
	return chunk, len(pairs)
}
