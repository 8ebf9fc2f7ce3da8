package onesided

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/rma"
)

// Blocks sends block Src[i] to block Dst[i], in each of some layers.
type Blocks struct {
	Dst, Src   []int
	FirstLayer int
	Layers     int // 0 for all from FirstLayer on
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
	if few || src.BlockSize < minPairedBlock || max(dst.Blocks, src.Blocks) > math.MaxUint32 {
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
	case dst.BlockSize != src.BlockSize:
		err = invalid("the destination's blocks have %d bytes, and the source's %d", dst.BlockSize, src.BlockSize)
	case b.Layers == 0 && dst.Layers != src.Layers:
		err = invalid("the destination has %d layers and the source %d: say how many are meant", dst.Layers, src.Layers)
	case b.FirstLayer < 0 || layers < 1 || layers > common-b.FirstLayer:
		err = fmt.Errorf("%w: %d layers from layer %d, of %d", ErrOutOfBounds, layers, b.FirstLayer, common)
	case len(b.Src) > MaxPieces/layers:
		err = invalid("%d blocks in %d layers are more than the limit of %d pieces", len(b.Src), layers, MaxPieces)
	}
	return blockShape{*dst, *src, b.FirstLayer, layers}, err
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
	pieces := newPieceList(s.layers * len(b.Src))
	for layer, i := range walk(s.layers, len(b.Src), s.blockMajor()) {
		pieces.add(memory.Piece{
			Dst:  s.dst.offset(s.firstLayer+layer, b.Dst[i]),
			Src:  s.src.offset(s.firstLayer+layer, b.Src[i]),
			Size: s.src.BlockSize,
		})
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
