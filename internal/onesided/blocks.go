package onesided

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/rma"
)

// Blocks sends block Src[i] to block Dst[i], in each of some layers. Package transfer documents its fields.
type Blocks struct {
	Dst, Src                []int
	FirstLayer, Layers      int
	DstHead, SrcHead, Heads int
}

const (
	// minPairedBlock is the size from which blocks are listed as pairs. Smaller ones are merged into pieces at once,
	// because only the merged sizes tell whether an adapter should read them.
	minPairedBlock = rma.MinRDMAPiece
	// minPaired is the number of blocks times layers below which their pieces cost less to send than the two layouts.
	minPaired = 32
)

// list checks the blocks against the layouts of the two regions, and returns what they move.
func (b *Blocks) list(dst, src *Layout) (transferList, error) {
	shape, err := b.shape(dst, src)
	if err != nil {
		return nil, err
	}
	few := len(b.Src)*shape.layers < minPaired
	if few || shape.rows() > 1 || shape.size < minPairedBlock || max(dst.Blocks, src.Blocks) > math.MaxUint32 {
		return b.pieces(&shape)
	}
	return b.pairs(&shape)
}

// shape checks all but the numbers of the blocks.
func (b *Blocks) shape(dst, src *Layout) (shape blockShape, err error) {
	layers := cmp.Or(b.Layers, src.Layers-b.FirstLayer)
	common := min(dst.Layers, src.Layers)
	switch {
	case len(b.Dst) != len(b.Src):
		err = invalid("%d destination blocks for %d source blocks", len(b.Dst), len(b.Src))
	case b.Layers == 0 && dst.Layers != src.Layers:
		err = invalid("the destination has %d layers and the source %d: say how many are meant", dst.Layers, src.Layers)
	case b.FirstLayer < 0 || layers < 1 || layers > common-b.FirstLayer:
		err = fmt.Errorf("%w: %d layers from layer %d, of %d", ErrOutOfBounds, layers, b.FirstLayer, common)
	}
	shape = blockShape{dst: *dst, src: *src, firstLayer: b.FirstLayer, layers: layers}
	if err == nil {
		err = b.slice(&shape)
	}
	if err == nil && len(b.Src) > MaxPieces/layers/shape.rows() {
		err = invalid("%d blocks in %d layers are more than the limit of %d pieces", len(b.Src), layers, MaxPieces)
	}
	return shape, err
}

// slice works out which bytes of each block move.
func (b *Blocks) slice(s *blockShape) error {
	dst, src := &s.dst, &s.src
	known := dst.Heads > 0 && src.Heads > 0
	whole := b.Heads == 0 && b.DstHead == 0 && b.SrcHead == 0
	switch {
	case known && dst.Rows != src.Rows:
		return invalid("the destination's blocks have %d rows of heads, and the source's %d", dst.Rows, src.Rows)
	case known && dst.headSize() != src.headSize():
		return invalid("the destination's heads have %d bytes in a block, and the source's %d", dst.headSize(), src.headSize())
	case known && whole && dst.Heads != src.Heads:
		return invalid("the destination has %d heads and the source %d: say which are meant", dst.Heads, src.Heads)
	case whole && dst.BlockSize != src.BlockSize:
		return invalid("the destination's blocks have %d bytes, and the source's %d", dst.BlockSize, src.BlockSize)
	case whole:
		s.size = src.BlockSize
		return nil
	case !known:
		return invalid("blocks can be sliced only if the layouts of both regions have heads")
	case b.Heads < 1:
		return invalid("a slice of %d heads", b.Heads)
	case !fits(b.DstHead, b.Heads, dst.Heads) || !fits(b.SrcHead, b.Heads, src.Heads):
		return fmt.Errorf("%w: %d heads, from head %d of %d to head %d of %d",
			ErrOutOfBounds, b.Heads, b.SrcHead, src.Heads, b.DstHead, dst.Heads)
	}
	inRow := src.headSize() / src.Rows
	s.dstStart, s.srcStart, s.size = b.DstHead*inRow, b.SrcHead*inRow, b.Heads*src.headSize()
	return nil
}

// checkNumbers checks that all blocks exist, and that none is a destination twice.
func (b *Blocks) checkNumbers(s *blockShape) error {
	if err := cmp.Or(s.dst.check(b.Dst), s.src.check(b.Src)); err != nil {
		return err
	}
	if block, found := repeated(b.Dst, s.dst.Blocks); found {
		return invalid("block %d is a destination twice", block)
	}
	return nil
}

// pieces checks the numbers, and lists the bytes that they stand for, in the order that lets most of them merge.
func (b *Blocks) pieces(s *blockShape) (pieceList, error) {
	if err := b.checkNumbers(s); err != nil {
		return nil, err
	}
	rows := s.rows()
	dstRow, srcRow := s.dst.BlockSize/rows, s.src.BlockSize/rows
	pieces := newPieceList(s.layers * len(b.Src) * rows)
	for layer, i := range walk(s.layers, len(b.Src), s.blockMajor()) {
		block := s.piece(layer, b.Dst[i], b.Src[i])
		for row := range rows {
			pieces.add(memory.Piece{Dst: block.Dst + row*dstRow, Src: block.Src + row*srcRow, Size: s.size / rows})
		}
	}
	return pieces, nil
}

// flagsPerPair is the most destination blocks for each pair at which clearing a flag for each is cheaper than checkNumbers.
const flagsPerPair = 32

var flagPool slicePool[bool]

// pairs checks the numbers, and lists them as pairs. Nothing can move before that is done, so it takes one pass if it can.
func (b *Blocks) pairs(s *blockShape) (*blockList, error) {
	l := &blockList{*s, pairPool.get(len(b.Src))}
	if s.dst.Blocks <= flagsPerPair*len(l.pairs) {
		taken := flagPool.get(s.dst.Blocks)
		defer flagPool.put(taken)
		clear(taken)
		if pairIfValid(l.pairs, b.Dst, b.Src, taken, s.src.Blocks) {
			return l, nil
		}
	}
	if err := b.checkNumbers(s); err != nil {
		return nil, err
	}
	for i := range l.pairs {
		l.pairs[i] = memory.BlockPair{Dst: uint32(b.Dst[i]), Src: uint32(b.Src[i])}
	}
	return l, nil
}

// pairIfValid fills pairs, and reports whether the numbers would pass checkNumbers.
// Taken has a cleared flag for each block of the destination.
func pairIfValid(pairs []memory.BlockPair, dst, src []int, taken []bool, srcBlocks int) bool {
	dst, src = dst[:len(pairs)], src[:len(pairs)]
	for i, to := range dst {
		from := src[i]
		if uint(to) >= uint(len(taken)) || uint(from) >= uint(srcBlocks) || taken[to] {
			return false
		}
		taken[to] = true
		pairs[i] = memory.BlockPair{Dst: uint32(to), Src: uint32(from)}
	}
	return true
}

// repeated finds a block that is in a list twice. All blocks must be less than among.
func repeated(blocks []int, among int) (block int, found bool) {
	seen := newBitmap(among, len(blocks))
	if seen == nil {
		sorted := slices.Sorted(slices.Values(blocks))
		for i := 1; i < len(sorted); i++ {
			if sorted[i] == sorted[i-1] {
				return sorted[i], true
			}
		}
		return 0, false
	}
	for _, b := range blocks {
		if seen.has(b) {
			return b, true
		}
		seen.add(b)
	}
	return 0, false
}
