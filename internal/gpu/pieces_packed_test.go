package gpu

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/memory"
)

func TestPackedOffsetsReachFarIfTheStridesAreAligned(t *testing.T) {
	const stride, blocks = 16 << 10, 1 << 22 // 64 GiB in each layer
	grid := memory.Grid{Start: 3 * stride, LayerStride: blocks * stride, BlockStride: stride, End: (2*blocks + 3) * stride}
	b := &memory.Blocks{Pairs: []memory.BlockPair{{Dst: blocks - 1, Src: 5}}, Layers: 2, Size: stride, Dst: grid, Src: grid}
	var word [1]uint64
	shift := commonShift(b)
	packBlocks(word[:], b, 1, shift)
	dst, src := int(uint32(word[0]))<<shift, int(word[0]>>32)<<shift
	if !CanCopyBlocks(b) || dst != grid.End-stride || src != (blocks+8)*stride {
		t.Errorf("the offsets are %d and %d, and CanCopyBlocks reports %v", dst, src, CanCopyBlocks(b))
	}
	b.Src.Start++
	if CanCopyBlocks(b) {
		t.Error("odd offsets beyond 4 GiB were allowed")
	}
}
