package gpu

import (
	"math"
	"math/bits"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// CanCopyBlocks reports whether CopyBlocks takes a list. Its blocks must need no cutting, and its offsets must fit in
// half a word once the zeros at the end of all are shifted out.
func CanCopyBlocks(b *memory.Blocks) bool {
	return b.Size <= bytesPerBlock && max(b.Dst.End, b.Src.End)>>commonShift(b) <= math.MaxUint32
}

// CopyBlocks is CopyPieces for a list that CanCopyBlocks allows, of which the host writes a third as much for each piece.
// Head is nil, or is what PackHead has returned for this list and has not been used.
func (d *Device) CopyBlocks(dst, src Pointer, b *memory.Blocks, head *Head, mapping *Mapping) (*Copying, error) {
	if head == nil {
		return d.copyBlocksFrom(0, dst, src, b, mapping)
	}
	ahead, err := head.job.launch(dst, src, mapping)
	if err != nil {
		return nil, err
	}
	rest, err := d.copyBlocksFrom(head.job.count, dst, src, b, mapping)
	if err != nil {
		ahead.Cancel()
		return nil, err
	}
	ahead.list.Retire() // the stream runs the rest after it, so the end of the rest stands for both
	return rest, nil
}

func (d *Device) copyBlocksFrom(first int, dst, src Pointer, b *memory.Blocks, mapping *Mapping) (*Copying, error) {
	job, err := d.newPackedJob(b, first, b.Count()-first)
	if err != nil {
		return nil, err
	}
	return job.launch(dst, src, mapping)
}

// Head is the first part of a list of blocks, written to pinned memory ahead of its copy. The GPU starts on it at once,
// and the host writes the rest meanwhile. Only one goroutine may use it at a time.
type Head struct{ job piecesJob }

const (
	// minHeaded is the number of pieces from which a head saves more than its launch costs.
	minHeaded = 8192
	// A head is one of headShare equal parts. A slow host writes the others in about the time that the GPU takes to copy it.
	headShare = 4
)

// WantsHead reports whether a head would shorten the copy of a list on an idle GPU.
func WantsHead(b *memory.Blocks) bool { return b.Count() >= minHeaded && CanCopyBlocks(b) }

// PackHead returns the head of a list that WantsHead, or nil if there is no memory for it. The caller must call Drop.
func (d *Device) PackHead(b *memory.Blocks) *Head {
	job, err := d.newPackedJob(b, 0, b.Count()/headShare)
	if err != nil {
		return nil
	}
	return &Head{job}
}

// Drop frees a head, unless it is nil or CopyBlocks has used it.
func (h *Head) Drop() {
	if h != nil && h.job.list != nil {
		h.job.list.Retire()
		h.job.list = nil
	}
}

// newPackedJob returns a job with that many of a list's pieces, from the first on.
func (d *Device) newPackedJob(b *memory.Blocks, first, count int) (piecesJob, error) {
	job, words, err := d.newPiecesJob(count)
	if err != nil {
		return job, err
	}
	shift := commonShift(b)
	packBlocks(words, b, first, shift)
	job.count = count
	job.bytes = count * b.Size
	job.form = uint64(shift)<<32 | uint64(b.Size)
	return job, nil
}

// commonShift returns how many of the lowest bits are zero in every offset of a list.
func commonShift(b *memory.Blocks) int {
	return bits.TrailingZeros32(uint32(b.Dst.Start | b.Dst.LayerStride | b.Dst.BlockStride |
		b.Src.Start | b.Src.LayerStride | b.Src.BlockStride))
}

// packBlocks fills out with a word for each piece from the first on, layer by layer.
// A word's low and high half are the shifted offsets in the destination and in the source.
func packBlocks(out []uint64, b *memory.Blocks, first, shift int) {
	word := func(dst, src int) uint64 { return uint64(dst>>shift) + uint64(src>>shift)<<32 }
	dstStride, srcStride := word(b.Dst.BlockStride, 0), word(0, b.Src.BlockStride)
	layer, pairs := first/len(b.Pairs), b.Pairs[first%len(b.Pairs):]
	for ; len(out) > 0; layer, pairs = layer+1, b.Pairs {
		start := word(b.Dst.Start+layer*b.Dst.LayerStride, b.Src.Start+layer*b.Src.LayerStride)
		out = out[packPairs(out, pairs, start, dstStride, srcStride):]
	}
}

// packPairs writes the words of as many pairs of one layer as fit, and returns their number.
func packPairs(out []uint64, pairs []memory.BlockPair, start, dstStride, srcStride uint64) int {
	pairs = pairs[:min(len(pairs), len(out))]
	out = out[:len(pairs)]
	for i, pair := range pairs {
		out[i] = start + uint64(pair.Dst)*dstStride + uint64(pair.Src)*srcStride
	}
	return len(pairs)
}
