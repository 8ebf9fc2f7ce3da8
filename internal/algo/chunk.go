package algo

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
)

// This file cuts buffers into blocks, messages into chunks, and chunks into pieces. All sizes are in bytes.

const (
	// stagingChunk is small enough that data which a rank copies twice stays in its second-level cache.
	stagingChunk = 128 << 10
	// linkChunk is large enough to make a system call worth its cost.
	linkChunk = 512 << 10

	cacheLine = 64
)

// block is one rank's part of a buffer.
type block struct{ start, size int }

// piece is the part of each chunk that a step handles.
type piece struct {
	start int // from the start of the chunk
	plan.Extent
}

// whole returns the piece that covers size bytes in a plan of one round.
func whole(size int) piece { return piece{Extent: plan.Extent{Width: size, Left: size}} }

// bytes returns the size of the call's count. That is one block, or for a vector kind all blocks together.
func (b *builder) bytes() int { return int(b.Count) * b.Type.Size() }

// totalBytes returns the size of the call's larger buffer. It is 0 for a pairwise kind, whose counts the ranks do not share.
func (b *builder) totalBytes() int {
	dstRole, srcRole := b.Kind.Roles(true)
	if !b.Kind.Vector() && (dstRole == operation.Blocked || srcRole == operation.Blocked) {
		return b.bytes() * b.Size()
	}
	return b.bytes()
}

// blocks returns each rank's block of a buffer, and the size of the largest.
func (b *builder) blocks(l operation.Layout) (blocks []block, largest int) {
	blocks = make([]block, b.Size())
	start := 0
	for rank := range blocks {
		size := b.bytes()
		if l.Counts != nil {
			size = l.Counts[rank] * b.Type.Size()
		}
		if l.Offsets != nil {
			start = l.Offsets[rank] * b.Type.Size()
		}
		blocks[rank] = block{start, size}
		start += size
		largest = max(largest, size)
	}
	return blocks, largest
}

// alignment returns the unit to which a piece of about size bytes is rounded. Large pieces are whole cache lines, so that
// no two ranks write the same line. Small ones are whole elements, since padding would make them uneven.
// A quantised piece is whole blocks of its format.
func (b *builder) alignment(size int) int {
	if b.quantizes {
		return b.blockBytes()
	}
	if size >= 16*cacheLine {
		return cacheLine
	}
	return b.Type.Size()
}

// largestChunk returns the largest aligned chunk within both limit and the user's bound. It holds at least one unit.
func (b *builder) largestChunk(limit int) int {
	if b.chunkLimit > 0 {
		limit = min(limit, b.chunkLimit)
	}
	return max(limit-limit%b.alignment(limit), b.alignment(0))
}

// pipelineChunk returns the chunk for data that goes one way through the staging buffer. Its readers are idle until the
// first chunk is in, so that chunk should be a small part of the message.
func (b *builder) pipelineChunk() int {
	return min(max(b.bytes()/16, b.limits.stagingChunk/4), b.limits.slot)
}

// cut divides size bytes into chunks of nearly equal length, none longer than limit, and sets the plan's rounds.
func (b *builder) cut(size, limit int) {
	limit = b.largestChunk(limit)
	rounds := max(1, divideUp(size, limit))
	stride := roundUp(divideUp(size, rounds), b.alignment(limit))
	b.setStride(size, min(size, stride))
}

// setStride makes the plan move size bytes in chunks of stride bytes. Even an empty message takes one round.
func (b *builder) setStride(size, stride int) {
	b.plan.Stride = stride
	b.plan.Rounds = max(1, divideUp(size, max(stride, 1)))
}

// chunkOf returns the piece that covers each whole chunk of size bytes. The plan's stride must be set.
func (b *builder) chunkOf(size int) piece {
	return piece{Extent: plan.Extent{Width: min(size, b.plan.Stride), Left: size}}
}

// part returns part i of n nearly equal, aligned parts of p.
func (b *builder) part(p piece, i, n int) piece {
	unit := b.alignment(p.Width / n)
	units := divideUp(p.Width, unit)
	edge := func(i int) int { return min(p.Width, divideUp(units*i, n)*unit) }
	from, to := edge(i), edge(i+1)
	return piece{start: p.start + from, Extent: plan.Extent{Width: to - from, Left: p.Left - from}}
}

func divideUp(a, b int) int { return (a + b - 1) / b }
func roundUp(a, b int) int  { return divideUp(a, b) * b }
