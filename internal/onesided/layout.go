package onesided

import (
	"cmp"
	"fmt"
	"iter"
	"slices"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// MaxPieces is the most ranges in one transfer, and the most blocks times layers.
const MaxPieces = 1 << 22

// maxTypeName keeps the text of a handle within the room that C has for it.
const maxTypeName = 20

// Layout describes a region as a paged cache. Package transfer documents its fields.
type Layout struct {
	Layers, Blocks, BlockSize int
	LayerStride, BlockStride  int
	Heads, Rows               int
	Type                      string
}

// fields lists the layout's fields to a codec, for a message that contains it.
func (l *Layout) fields(c *wire.Codec) {
	for _, number := range [...]*int{&l.Layers, &l.Blocks, &l.BlockSize, &l.LayerStride, &l.BlockStride, &l.Heads, &l.Rows} {
		wire.Number(c, number)
	}
	c.String(&l.Type)
}

// typeName returns PyTorch's name for an element type.
func typeName(t elem.Type) string {
	switch t {
	case elem.Float8E4M3:
		return "float8_e4m3fn"
	case elem.Float8E5M2:
		return "float8_e5m2"
	}
	return t.String()
}

// withType returns the layout with its type filled in. Bytes have no type, so that they go with any.
func (l Layout) withType(t elem.Type) Layout {
	l.Type = cmp.Or(l.Type, typeName(t))
	if l.Type == typeName(elem.Uint8) {
		l.Type = ""
	}
	return l
}

// checkTypes refuses a transfer between elements of different types.
func checkTypes(dst, src *Layout) error {
	if dst.Type != src.Type && dst.Type != "" && src.Type != "" {
		return invalid("the destination holds %s, and the source %s", dst.Type, src.Type)
	}
	return nil
}

// withHeads returns the layout with its rows filled in, if its blocks can be divided into those heads.
func (l Layout) withHeads() (Layout, error) {
	if l.Heads > 0 && l.Rows == 0 {
		l.Rows = 1
	}
	switch {
	case l.Heads == 0 && l.Rows == 0:
	case l.Heads < 1 || l.Rows < 1 || l.BlockSize%l.Rows != 0 || l.BlockSize/l.Rows%l.Heads != 0:
		return l, invalid("a block of %d bytes cannot have %d rows of %d heads", l.BlockSize, l.Rows, l.Heads)
	}
	return l, nil
}

// headSize returns the bytes that a head has in a block, in all rows together.
func (l *Layout) headSize() int { return l.BlockSize / l.Heads }

// within returns the layout with its strides and rows filled in, if it fits in that many bytes.
func (l Layout) within(size int) (Layout, error) {
	if l.Layers < 1 || l.Blocks < 1 || l.BlockSize < 1 || l.LayerStride < 0 || l.BlockStride < 0 {
		return l, invalid("the layout %+v needs positive counts and strides", l)
	}
	if len(l.Type) > maxTypeName {
		return l, invalid("the name of the type %q has more than %d bytes", l.Type, maxTypeName)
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
	return l.withHeads()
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
