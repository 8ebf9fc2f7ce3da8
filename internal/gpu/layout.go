package gpu

import (
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// block is a part of a buffer, in bytes.
type block struct{ start, size int }

// The operations whose buffer has a block for each rank.
const (
	allToAll   = 1<<operation.AllToAll | 1<<operation.AllToAllV
	dstBlocked = allToAll | 1<<operation.AllGather | 1<<operation.AllGatherV | 1<<operation.Gather | 1<<operation.GatherV
	srcBlocked = allToAll | 1<<operation.ReduceScatter | 1<<operation.ReduceScatterV | 1<<operation.Scatter | 1<<operation.ScatterV
)

func in(kinds uint32, kind operation.Kind) bool { return kinds>>kind&1 != 0 }

// blocksOf returns the parts of a buffer that an operation uses: none, all of it, or a block for each rank.
func blocksOf(v *memory.View, l *operation.Layout, op *engine.Op, blocked uint32, ranks int) []block {
	if v.Type == 0 {
		return nil
	}
	if !in(blocked, op.Kind) {
		return []block{{0, v.Size()}}
	}
	blocks, next := make([]block, ranks), 0
	for rank := range blocks {
		size := v.Size() / ranks
		if l.Counts != nil {
			size = l.Counts[rank] * v.Type.Size()
		}
		if l.Offsets != nil {
			next = l.Offsets[rank] * v.Type.Size()
		}
		blocks[rank], next = block{next, size}, next+size
	}
	return blocks
}

// measure returns where the last block ends, and the size of the largest.
func (s *side) measure() (extent, largest int) {
	for _, b := range s.blocks {
		if b.size > 0 {
			extent, largest = max(extent, b.start+b.size), max(largest, b.size)
		}
	}
	return extent, largest
}

// copyBlocks copies the bytes from up to to of each block, between two buffers of one layout.
func (s *script) copyBlocks(dst, src Pointer, blocks []block, from, to int) {
	for _, b := range blocks {
		if at := Pointer(b.start + from); from < b.size {
			s.copy(dst+at, src+at, min(to, b.size)-from)
		}
	}
}
