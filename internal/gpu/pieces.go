package gpu

import (
	"math"
	"math/bits"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// Copying is a kernel that is copying a list of pieces. Only one goroutine may use it at a time.
type Copying struct {
	list *CommandList // nil once the copy has ended
	err  error
}

const (
	// bytesPerBlock is about how much one thread block copies. Larger pieces are cut, so that they spread over the GPU.
	bytesPerBlock = 64 << 10
	// maxPiecesPerBlock is MOST_PIECES in cuda/kernels/blocks.cu.
	maxPiecesPerBlock = 64
	pieceWords        = int(unsafe.Sizeof(memory.Piece{})) / 8
)

// CopyPieces starts to copy pieces, whose sizes add up to bytes, between two buffers that this GPU can access.
// If one of the buffers lies in a mapping, that stays mapped until the kernel has ended. Otherwise mapping is nil.
func (d *Device) CopyPieces(dst, src Pointer, pieces []memory.Piece, bytes int, mapping *Mapping) (*Copying, error) {
	maxPieces := len(pieces) + bytes/bytesPerBlock
	return d.startCopy(dst, src, bytes, mapping, pieceWords*maxPieces, func(job []uint64) (int, uint64) {
		return cutPieces(unsafe.Slice((*memory.Piece)(unsafe.Pointer(&job[0])), maxPieces), pieces), 0
	})
}

// CanCopyBlocks reports whether CopyBlocks takes a list. Its blocks must need no cutting, and its offsets must fit in
// half a word once the zeros at the end of all are shifted out.
func CanCopyBlocks(b *memory.Blocks) bool {
	return b.Size <= bytesPerBlock && max(b.Dst.End, b.Src.End)>>commonShift(b) <= math.MaxUint32
}

// An idle GPU is given a head start on a list of at least minSplit blocks: the first of headStart equal parts is
// launched before the others are written. A slow host writes the others in about the time that the GPU takes to copy
// the first, and for a shorter list the second launch would cost more than it saves.
const (
	minSplit  = 8192
	headStart = 4
)

// CopyBlocks is CopyPieces for a list that CanCopyBlocks allows, of which the host writes a third as much for each piece.
// Idle says that the caller has no other copy under way.
func (d *Device) CopyBlocks(dst, src Pointer, b *memory.Blocks, mapping *Mapping, idle bool) (*Copying, error) {
	start := func(first, count int) (*Copying, error) {
		return d.startCopy(dst, src, count*b.Size, mapping, count, func(job []uint64) (int, uint64) {
			shift := commonShift(b)
			packBlocks(job[:count], b, first, shift)
			return count, uint64(shift)<<32 | uint64(b.Size)
		})
	}
	if !idle || b.Count() < minSplit {
		return start(0, b.Count())
	}
	split := b.Count() / headStart
	head, err := start(0, split)
	if err != nil {
		return nil, err
	}
	rest, err := start(split, b.Count()-split)
	if err != nil {
		head.Cancel()
		return nil, err
	}
	head.list.Retire() // the stream runs the rest after it, so the end of the rest stands for both
	return rest, nil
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

// startCopy launches the kernel on a job of up to that many words. The function write fills those in, and returns the
// number of pieces and the list's form, which cuda/kernels/blocks.cu describes.
func (d *Device) startCopy(
	dst, src Pointer, bytes int, mapping *Mapping, words int, write func(job []uint64) (pieces int, form uint64),
) (*Copying, error) {
	l, err := d.NewCommandList(d.copyStream, copyStreamSlot, words)
	if err != nil {
		return nil, err
	}
	if mapping != nil {
		mapping.Retain()
		l.Adopt(mapping)
	}
	at, job := l.NewJob(words)
	n, form := write(job)
	perBlock := max(min(bytesPerBlock/max(bytes/n, 1), maxPiecesPerBlock, n/d.MaxBlocks()), 1)
	args := [5]uint64{uint64(dst), uint64(src), uint64(n), uint64(perBlock), form}
	l.Launch(Kernel{Family: BlocksFamily}, (n+perBlock-1)/perBlock, Launch{Job: at, Args: args})
	if err := l.Submit(); err != nil {
		l.Retire()
		return nil, err
	}
	d.ScheduleCleanup() // Done does not call the driver, so only a cleanup pass would notice that the GPU has broken
	return &Copying{list: l}, nil
}

// cutPieces writes pieces to out, cut to at most bytesPerBlock each, and returns how many it wrote.
func cutPieces(out, pieces []memory.Piece) (n int) {
	for _, p := range pieces {
		for p.Size > bytesPerBlock {
			out[n] = memory.Piece{Dst: p.Dst, Src: p.Src, Size: bytesPerBlock}
			n++
			p = memory.Piece{Dst: p.Dst + bytesPerBlock, Src: p.Src + bytesPerBlock, Size: p.Size - bytesPerBlock}
		}
		out[n] = p
		n++
	}
	return n
}

// Done reports whether all pieces have been copied. After an error nothing more will be. It does not call the driver.
func (c *Copying) Done() (bool, error) {
	if l := c.list; l != nil {
		if !l.drained() {
			c.err = l.device.Err()
			if c.err == nil {
				return false, nil
			}
		}
		c.list = nil
		l.Retire()
	}
	return c.err == nil, c.err
}

// Cancel returns once the kernel has ended. A kernel that has been launched cannot be stopped.
func (c *Copying) Cancel() {
	if c.list != nil {
		_ = c.list.Synchronize() // Done reports the error
		_, _ = c.Done()
	}
}
