package memory

// Blocks is a compact list of pieces of one size. Each pair of block numbers stands for a piece in each of some layers.
type Blocks struct {
	Pairs        []BlockPair
	Layers, Size int
	Dst, Src     Grid
}

// BlockPair sends a block of the source to a block of the destination.
type BlockPair struct{ Dst, Src uint32 }

// Grid says where blocks lie in a buffer. Block b of layer l starts at byte Start + l*LayerStride + b*BlockStride.
type Grid struct {
	Start, LayerStride, BlockStride int
	End                             int // no listed block reaches beyond this byte
}

// Count returns the number of pieces.
func (b *Blocks) Count() int { return len(b.Pairs) * b.Layers }
