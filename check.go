package tutti

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/call"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// role says what an operation does with one of its buffers.
type role uint8

const (
	unused   role = 0
	whole    role = 1 << iota // it is one block
	blocked                   // it has a block for each rank
	rootOnly                  // it is unused on other ranks
)

var roles = [call.Limit]struct{ dst, src role }{
	call.AllReduce:      {whole, whole},
	call.Reduce:         {whole | rootOnly, whole},
	call.Broadcast:      {whole, whole | rootOnly},
	call.AllGather:      {blocked, whole},
	call.AllGatherV:     {blocked, whole},
	call.ReduceScatter:  {whole, blocked},
	call.ReduceScatterV: {whole, blocked},
	call.AllToAll:       {blocked, blocked},
	call.AllToAllV:      {blocked, blocked},
	call.Gather:         {blocked | rootOnly, whole},
	call.GatherV:        {blocked | rootOnly, whole},
	call.Scatter:        {whole, blocked | rootOnly},
	call.ScatterV:       {whole, blocked | rootOnly},
	call.Send:           {unused, whole},
	call.Recv:           {whole, unused},
}

func (c *Comm) uses(op *Op, r role) bool {
	return r != unused && (r&rootOnly == 0 || op.rank == c.rank)
}

// side is a buffer that has been checked.
type side struct {
	role
	start, count int // of this rank's block
	total        int // elements in all blocks
}

// check fills in the engine's form of op, or says what is wrong with it.
func (c *Comm) check(op *Op, checked *engine.Op) error {
	kind := op.kind
	switch {
	case kind == call.None:
		return errors.New("use a function such as AllReduce to make an Op")
	case op.rank < 0 || op.rank >= c.size:
		return fmt.Errorf("rank %d is not in this communicator of %d", op.rank, c.size)
	case op.tag < 0:
		return fmt.Errorf("tag %d is negative", op.tag)
	case op.anySource && op.dst.Device != 0:
		return errors.New("a receive from any rank takes only host memory: name the peer, or receive on the host and copy")
	}
	dst, src := side{role: roles[kind].dst}, side{role: roles[kind].src}
	if err := c.checkSide(&dst, op, &op.dst, &op.dstBlocks); err != nil {
		return fmt.Errorf("dst: %w", err)
	}
	if err := c.checkSide(&src, op, &op.src, &op.srcBlocks); err != nil {
		return fmt.Errorf("src: %w", err)
	}

	checked.Kind = kind
	if dst.role != unused {
		checked.Type, checked.Count, checked.Out = op.dst.Type, int64(dst.count), op.dst.Data
	}
	if src.role != unused {
		checked.Type, checked.Count, checked.In = op.src.Type, int64(src.count), op.src.Data
	}
	if dst.role != unused && src.role != unused {
		checked.InPlace = overlap(&op.dst, &op.src)
		if err := checkPair(op, &dst, &src, checked.InPlace); err != nil {
			return err
		}
	}
	if kind.Tagged() {
		checked.Peer, checked.Tag = op.rank, op.tag
	} else {
		checked.Root = int32(op.rank)
	}
	if op.anySource {
		checked.Peer, checked.Source = engine.AnySource, op.source
	}
	if kind.Varied() {
		describeBlocks(op, &dst, &src, checked)
	}
	if kind.Reduces() {
		checked.Op, checked.Factor = op.reduction.decode()
		return checkReduction(checked.Op, checked.Factor, checked.Type)
	}
	return nil
}

func (c *Comm) checkSide(s *side, op *Op, b *memory.View, blocks *plan.Layout) error {
	if s.role&rootOnly != 0 && op.rank != c.rank {
		s.role = unused
	}
	switch {
	case s.role == unused:
	case b.Type == elem.None:
		return errors.New("the zero Buffer has no type")
	case !b.Valid():
		return fmt.Errorf("%d elements at address %p", b.Length, b.Data)
	case s.role&whole != 0:
		s.count = b.Length
	case op.kind.Varied():
		return c.checkBlocks(s, b.Length, blocks, b == &op.dst)
	case b.Length%c.size != 0:
		return fmt.Errorf("%d elements do not divide among %d ranks", b.Length, c.size)
	default:
		s.count = b.Length / c.size
		s.start = s.count * c.rank
	}
	return nil
}

func (c *Comm) checkBlocks(s *side, length int, blocks *plan.Layout, isDst bool) error {
	if len(blocks.Counts) != c.size || blocks.Offsets != nil && len(blocks.Offsets) != c.size {
		return fmt.Errorf("%d counts and %d offsets for %d ranks", len(blocks.Counts), len(blocks.Offsets), c.size)
	}
	end, inOrder := 0, true
	for rank, count := range blocks.Counts {
		start := end
		if blocks.Offsets != nil {
			start = blocks.Offsets[rank]
		}
		if count < 0 || start < 0 || count > length-start {
			return fmt.Errorf("block %d, of %d elements at offset %d, does not fit in %d elements", rank, count, start, length)
		}
		if rank == c.rank {
			s.start, s.count = start, count
		}
		end, inOrder, s.total = start+count, inOrder && start >= end, s.total+count
	}
	if isDst && !inOrder {
		return checkDisjoint(blocks)
	}
	return nil
}

var rankLists = sync.Pool{New: func() any { return new([]int) }}

func checkDisjoint(blocks *plan.Layout) error {
	room := rankLists.Get().(*[]int)
	defer rankLists.Put(room)
	ranks := (*room)[:0]
	for rank, count := range blocks.Counts {
		if count > 0 {
			ranks = append(ranks, rank)
		}
	}
	*room = ranks
	slices.SortFunc(ranks, func(a, b int) int { return cmp.Compare(blocks.Offsets[a], blocks.Offsets[b]) })
	for i := 1; i < len(ranks); i++ {
		if a, b := ranks[i-1], ranks[i]; blocks.Offsets[a]+blocks.Counts[a] > blocks.Offsets[b] {
			return fmt.Errorf("blocks %d and %d overlap", a, b)
		}
	}
	return nil
}

func checkPair(op *Op, dst, src *side, overlaps bool) error {
	if op.dst.Type != op.src.Type {
		return fmt.Errorf("dst is %v and src is %v", op.dst.Type, op.src.Type)
	}
	if dst.count != src.count {
		return fmt.Errorf("this rank's part has %d elements in dst (of length %d) and %d in src (of length %d)",
			dst.count, op.dst.Length, src.count, op.src.Length)
	}
	if !overlaps {
		return nil
	}
	to, from, size := uintptr(op.dst.Data), uintptr(op.src.Data), op.dst.Type.Size()
	inPlace := to+uintptr(dst.start*size) == from+uintptr(src.start*size)
	if inPlace && op.kind == call.AllToAllV {
		inPlace = to == from && op.dstBlocks.Equal(&op.srcBlocks)
	}
	if inPlace && op.kind == call.ReduceScatterV && op.srcBlocks.Offsets != nil {
		return checkDisjoint(&op.srcBlocks) // one of them is written
	}
	if !inPlace {
		return errors.New("dst and src overlap, but not as in an in-place call")
	}
	return nil
}

// describeBlocks gives a V form its layouts, and the count on which all ranks agree.
func describeBlocks(op *Op, dst, src *side, checked *engine.Op) {
	if dst.role&blocked != 0 {
		checked.Dst = op.dstBlocks
	}
	if src.role&blocked != 0 {
		checked.Src = op.srcBlocks
	}
	if checked.Count = int64(dst.total + src.total); op.kind.Pairwise() {
		checked.Count, checked.Own = 0, max(dst.count, src.count)
	}
}

func checkReduction(op reduce.Op, factor float64, typ elem.Type) error {
	switch {
	case !op.Accepts(typ):
		return fmt.Errorf("the reduction %v does not apply to %v", op, typ)
	case op != reduce.ScaledSum:
	case factor-factor != 0:
		return errors.New("the reduction is unknown, or a ScaledSum whose factor is not finite")
	case !typ.IsFloat() && (factor != math.Trunc(factor) || math.Abs(factor) > 1<<53):
		return fmt.Errorf("a ScaledSum of %v needs a whole factor within ±2^53, not %g", typ, factor)
	}
	return nil
}
