package exec

import (
	"math"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// Buffers are the buffers of one operation on this rank. One that the rank does not use is the zero View.
type Buffers struct{ Dst, Src memory.View }

// deviceOp is an operation together with the location of its buffers.
type deviceOp struct {
	*engine.Op
	dst, src buffer
	factorAt gpu.Pointer // where the factor of a ScaledSum is in device memory, or 0 if it is in Op.Factor
}

// buffer is the destination or the source of an operation.
type buffer struct {
	at         gpu.Pointer
	allocation gpu.Allocation
	blocks     []block // the parts that the operation uses: none, the whole buffer, or one for each rank
}

// block is a range of bytes in a buffer.
type block struct{ start, size int }

// side selects one of an operation's two buffers.
type side int

const (
	dstSide side = iota
	srcSide
)

// isBlocked reports whether one of a kind's buffers has a block for each rank, on the ranks that use it.
func isBlocked(kind operation.Kind, s side) bool {
	dst, src := kind.Roles(true)
	if s == dstSide {
		return dst == operation.Blocked
	}
	return src == operation.Blocked
}

// blockedSides returns how many of a kind's two buffers have a block for each rank. An AllToAll has two.
func blockedSides(kind operation.Kind) (n int) {
	for _, s := range [...]side{dstSide, srcSide} {
		if isBlocked(kind, s) {
			n++
		}
	}
	return n
}

// locateAll checks the buffers of a request's operations, and finds their allocations.
func (x *Executor) locateAll(request *engine.Request, buffers []Buffers) ([]deviceOp, error) {
	ops := make([]deviceOp, 0, len(buffers))
	for op := range request.Ops {
		located, err := x.locate(op, &buffers[len(ops)])
		if x.isCallersFault(err) {
			return nil, err
		}
		ops = append(ops, located)
	}
	return ops, nil
}

func (x *Executor) locate(op *engine.Op, buffers *Buffers) (located deviceOp, err error) {
	located = deviceOp{
		Op:  op,
		dst: newBuffer(&buffers.Dst, &op.Dst, isBlocked(op.Kind, dstSide), x.config.Size),
		src: newBuffer(&buffers.Src, &op.Src, isBlocked(op.Kind, srcSide), x.config.Size),
	}
	if located.dst.allocation, err = x.device.Locate(buffers.Dst); err != nil {
		return located, err
	}
	located.src.allocation, err = x.device.Locate(buffers.Src)
	return located, err
}

func newBuffer(v *memory.View, layout *operation.Layout, blocked bool, ranks int) buffer {
	b := buffer{at: gpu.AddressOf(*v)}
	switch {
	case v.Type == 0: // this rank does not use the buffer
	case blocked:
		b.blocks = blocksOf(v, layout, ranks)
	default:
		b.blocks = []block{{0, v.Size()}}
	}
	return b
}

// blocksOf cuts a view into a block for each rank.
func blocksOf(v *memory.View, layout *operation.Layout, ranks int) []block {
	blocks := make([]block, ranks)
	start := 0
	for rank := range blocks {
		size := v.Size() / ranks
		if layout.Counts != nil {
			size = layout.Counts[rank] * v.Type.Size()
		}
		if layout.Offsets != nil {
			start = layout.Offsets[rank] * v.Type.Size()
		}
		blocks[rank] = block{start, size}
		start += size
	}
	return blocks
}

// measure returns the offset at which the buffer's last block ends, and the size of its largest.
func (b *buffer) measure() (extent, largest int) {
	for _, block := range b.blocks {
		if block.size > 0 {
			extent = max(extent, block.start+block.size)
			largest = max(largest, block.size)
		}
	}
	return extent, largest
}

// copyBlocks adds copies of whole blocks between two buffers that have the same layout.
func copyBlocks(list *gpu.CommandList, dst, src gpu.Pointer, blocks []block) {
	copyChunks(list, dst, src, blocks, 0, math.MaxInt)
}

// copyChunks is copyBlocks for only the bytes [from, to) of each block.
func copyChunks(list *gpu.CommandList, dst, src gpu.Pointer, blocks []block, from, to int) {
	for _, b := range blocks {
		if from < b.size {
			at := gpu.Pointer(b.start + from)
			list.Copy(dst+at, src+at, min(to, b.size)-from)
		}
	}
}

// countBytes returns the size of a call's Count elements.
func countBytes(c *operation.Call) int { return int(c.Count) * c.Type.Size() }
