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

// CopyBlocks is CopyPieces for a list that CanCopyBlocks allows. The host writes a third as much for each piece.
func (d *Device) CopyBlocks(dst, src Pointer, b *memory.Blocks, mapping *Mapping) (*Copying, error) {
	return d.startCopy(dst, src, b.Count()*b.Size, mapping, b.Count(), func(job []uint64) (int, uint64) {
		shift := commonShift(b)
		for layer := range b.Layers {
			packLayer(job[layer*len(b.Pairs):], b, layer, shift)
		}
		return b.Count(), uint64(shift)<<32 | uint64(b.Size)
	})
}

// commonShift returns how many of the lowest bits are zero in every offset of a list.
func commonShift(b *memory.Blocks) int {
	return bits.TrailingZeros32(uint32(b.Dst.Start | b.Dst.LayerStride | b.Dst.BlockStride |
		b.Src.Start | b.Src.LayerStride | b.Src.BlockStride))
}

// packLayer writes a word for each pair, with the shifted offsets in the destination and the source as its low and high half.
func packLayer(out []uint64, b *memory.Blocks, layer, shift int) {
	low := func(offset int) uint64 { return uint64(offset >> shift) }
	high := func(offset int) uint64 { return uint64(offset>>shift) << 32 }
	start := low(b.Dst.Start+layer*b.Dst.LayerStride) + high(b.Src.Start+layer*b.Src.LayerStride)
	dstStride, srcStride := low(b.Dst.BlockStride), high(b.Src.BlockStride)
	out = out[:len(b.Pairs)]
	for i, pair := range b.Pairs {
		out[i] = start + uint64(pair.Dst)*dstStride + uint64(pair.Src)*srcStride
	}
}

// startCopy launches the kernel on a job of up to that many words. The function write fills those in, and returns the
// number of pieces and the list's form, which cuda/kernels/blocks.cu describes.
func (d *Device) startCopy(
	dst, src Pointer, bytes int, mapping *Mapping, words int, write func(job []uint64) (pieces int, form uint64),
) (*Copying, error) {
	words = max(words, JobHeaderWords)
	l, err := d.NewCommandList(d.copyStream, copyStreamSlot, 0, words)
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
