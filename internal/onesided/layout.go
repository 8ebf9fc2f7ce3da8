package onesided

import (
	"cmp"
	"fmt"
	"iter"
	"slices"

	"github.com/tutti-ccl/tutti/internal/wire"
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

// fields lists the layout's fields to a codec, for a message that contains it.
func (l *Layout) fields(c *wire.Codec) {
	for _, number := range [...]*int{&l.Layers, &l.Blocks, &l.BlockSize, &l.LayerStride, &l.BlockStride} {
		wire.Number(c, number)
	}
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
