package onesided

import (
	"cmp"
	"fmt"
	"iter"
	"slices"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// MaxPieces is the most ranges in one transfer, and the most blocks times layers.
const MaxPieces = 1 << 22

// Layout describes a region as a paged cache. Block b of layer l has BlockSize bytes,
// and starts at byte l*LayerStride + b*BlockStride. Keys and values that lie apart count as two layers.
type Layout struct {
	Layers, Blocks, BlockSize int
	// If both are zero, each layer's blocks lie end to end, and so do the layers.
	LayerStride, BlockStride int
}

// Blocks sends block Src[i] to block Dst[i], in each of some layers.
type Blocks struct {
	Dst, Src   []int
	FirstLayer int
	Layers     int // 0 for all from FirstLayer on
}

// within returns the layout with its strides filled in, if it fits in that many bytes.
func (l Layout) within(size int) (Layout, error) {
	if l.Layers < 1 || l.Blocks < 1 || l.BlockSize < 1 || l.LayerStride < 0 || l.BlockStride < 0 {
		return l, invalid("the layout %+v needs positive counts and strides", l)
	}
	if l.Blocks > size/l.BlockSize/l.Layers {
		return l, invalid("the layout %+v does not fit in %d bytes", l, size)
	}
	if l.LayerStride == 0 && l.BlockStride == 0 {
		l.LayerStride, l.BlockStride = l.Blocks*l.BlockSize, l.BlockSize
	}
	type axis struct{ count, stride int }
	axes := []axis{{l.Blocks, l.BlockStride}, {l.Layers, l.LayerStride}}
	slices.SortFunc(axes, func(a, b axis) int { return cmp.Compare(a.stride, b.stride) })
	reach := l.BlockSize // the bytes that the axes so far span
	for _, a := range axes {
		switch {
		case a.count == 1:
		case a.stride < reach:
			return l, invalid("the strides of the layout %+v make blocks overlap", l)
		case a.stride > (size-reach)/(a.count-1):
			return l, invalid("the layout %+v does not fit in %d bytes", l, size)
		}
		reach += (a.count - 1) * a.stride
	}
	return l, nil
}

func (l *Layout) offset(layer, block int) int { return layer*l.LayerStride + block*l.BlockStride }

// blockMajor reports whether a block's layers lie closer together than a layer's blocks.
func (l *Layout) blockMajor() bool { return l.BlockStride > l.LayerStride }

// walk yields each pair of a layer and a block, layer by layer or block by block.
func walk(layers, blocks int, blockMajor bool) iter.Seq2[int, int] {
	return func(yield func(layer, block int) bool) {
		outer, inner := layers, blocks
		if blockMajor {
			outer, inner = inner, outer
		}
		for i := range outer {
			for j := range inner {
				layer, block := i, j
				if blockMajor {
					layer, block = j, i
				}
				if !yield(layer, block) {
					return
				}
			}
		}
	}
}

func (l *Layout) check(blocks []int) error {
	if i := slices.IndexFunc(blocks, func(b int) bool { return b < 0 || b >= l.Blocks }); i >= 0 {
		return fmt.Errorf("%w: block %d of %d", ErrOutOfBounds, blocks[i], l.Blocks)
	}
	return nil
}

// pieces lists the bytes that the blocks stand for, in the order that lets most of them merge.
func (b *Blocks) pieces(dst, src *Layout) (list pieceList, err error) {
	layers := cmp.Or(b.Layers, src.Layers-b.FirstLayer)
	common := min(dst.Layers, src.Layers)
	switch {
	case len(b.Dst) != len(b.Src):
		return nil, invalid("%d destination blocks for %d source blocks", len(b.Dst), len(b.Src))
	case dst.BlockSize != src.BlockSize:
		return nil, invalid("the destination's blocks have %d bytes, and the source's %d", dst.BlockSize, src.BlockSize)
	case b.Layers == 0 && dst.Layers != src.Layers:
		return nil, invalid("the destination has %d layers and the source %d: say how many are meant", dst.Layers, src.Layers)
	case b.FirstLayer < 0 || layers < 1 || layers > common-b.FirstLayer:
		return nil, fmt.Errorf("%w: %d layers from layer %d, of %d", ErrOutOfBounds, layers, b.FirstLayer, common)
	case len(b.Src) > MaxPieces/layers:
		return nil, invalid("%d blocks in %d layers are more than the limit of %d pieces", len(b.Src), layers, MaxPieces)
	}
	if err := cmp.Or(dst.check(b.Dst), src.check(b.Src)); err != nil {
		return nil, err
	}
	if block, found := repeated(b.Dst, dst.Blocks); found {
		return nil, invalid("block %d is a destination twice", block)
	}
	list = newList(layers * len(b.Src))
	for layer, i := range walk(layers, len(b.Src), dst.blockMajor() && src.blockMajor()) {
		list.add(memory.Piece{
			Dst:  dst.offset(b.FirstLayer+layer, b.Dst[i]),
			Src:  src.offset(b.FirstLayer+layer, b.Src[i]),
			Size: src.BlockSize,
		})
	}
	return list, nil
}

// repeated finds a block that is in a list twice. All blocks must be less than among.
func repeated(blocks []int, among int) (block int, found bool) {
	if among > 1024*len(blocks) { // a bitmap would cost more than the list
		sorted := slices.Sorted(slices.Values(blocks))
		for i := 1; i < len(sorted); i++ {
			if sorted[i] == sorted[i-1] {
				return sorted[i], true
			}
		}
		return 0, false
	}
	seen := make([]uint64, among/64+1)
	for _, b := range blocks {
		if seen[uint(b)/64]>>(uint(b)%64)&1 != 0 {
			return b, true
		}
		seen[uint(b)/64] |= 1 << (uint(b) % 64)
	}
	return 0, false
}

// rangePieces checks ranges against the sizes of the two regions, and merges those that are neighbours.
func rangePieces(ranges []memory.Piece, dstSize, srcSize int) (list pieceList, err error) {
	if len(ranges) > MaxPieces {
		return nil, invalid("%d ranges are more than the limit of %d", len(ranges), MaxPieces)
	}
	list = newList(len(ranges))
	for _, r := range ranges {
		if !fits(r.Dst, r.Size, dstSize) || !fits(r.Src, r.Size, srcSize) {
			return nil, fmt.Errorf("%w: %+v, from a region of %d bytes to one of %d", ErrOutOfBounds, r, srcSize, dstSize)
		}
		list.add(r)
	}
	return list, nil
}

// fits reports whether size bytes at an offset lie within a region of a given size. It cannot overflow.
func fits(offset, size, in int) bool { return offset >= 0 && size >= 0 && size <= in-offset }
