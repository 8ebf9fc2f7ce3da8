package operation

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// side is a buffer that has been checked.
type side struct {
	Role
	start, count int // of this rank's block
	total        int // elements in all blocks
}

// Check says what is wrong with op on rank own of size ranks. If nothing is, it fills in checked, which must be zero.
func (op *Op) Check(own, size int, checked *Checked) error {
	kind := op.Kind
	switch {
	case kind == None:
		return errors.New("use a function such as AllReduce to make an Op")
	case op.Rank < 0 || op.Rank >= size:
		return fmt.Errorf("rank %d is not in this communicator of %d", op.Rank, size)
	case op.Tag < 0:
		return fmt.Errorf("tag %d is negative", op.Tag)
	case op.AnySource && op.Dst.Device != 0:
		return errors.New("a receive from any rank takes only host memory: name the peer, or receive on the host and copy")
	}
	var dst, src side
	dst.Role, src.Role = op.Roles(own)
	if err := dst.check(op, own, size, &op.Dst, &op.DstBlocks); err != nil {
		return fmt.Errorf("dst: %w", err)
	}
	if err := src.check(op, own, size, &op.Src, &op.SrcBlocks); err != nil {
		return fmt.Errorf("src: %w", err)
	}

	checked.Kind, checked.Bytes = kind, max(op.Dst.Size(), op.Src.Size())
	if dst.Role != Unused {
		checked.Type, checked.Count, checked.Out = op.Dst.Type, int64(dst.count), op.Dst.Data
	}
	if src.Role != Unused {
		checked.Type, checked.Count, checked.In = op.Src.Type, int64(src.count), op.Src.Data
	}
	if dst.Role != Unused && src.Role != Unused {
		checked.InPlace = Overlap(&op.Dst, &op.Src)
		if err := checkPair(op, &dst, &src, checked.InPlace); err != nil {
			return err
		}
	}
	if kind.PointToPoint() {
		checked.Peer, checked.Tag = op.Rank, op.Tag
	} else {
		checked.Root = int32(op.Rank)
	}
	if op.AnySource {
		checked.Peer, checked.Source = AnySource, op.Source
	}
	if kind.Vector() {
		describeBlocks(op, &dst, &src, checked)
	}
	if kind.Reduces() {
		checked.Op, checked.Factor = op.Reduction.Decode()
		return checkReduction(checked.Op, checked.Factor, checked.Type)
	}
	return nil
}

func (s *side) check(op *Op, own, size int, b *memory.View, blocks *Layout) error {
	switch {
	case s.Role == Unused:
	case b.Type == elem.None:
		return errors.New("the zero Buffer has no type")
	case !b.Valid():
		return fmt.Errorf("%d elements at address %p", b.Length, b.Data)
	case s.Role == Whole:
		s.count = b.Length
	case op.Kind.Vector():
		return s.checkBlocks(own, size, b.Length, blocks, b == &op.Dst)
	case b.Length%size != 0:
		return fmt.Errorf("%d elements do not divide among %d ranks", b.Length, size)
	default:
		s.count = b.Length / size
		s.start = s.count * own
	}
	return nil
}

func (s *side) checkBlocks(own, size, length int, blocks *Layout, isDst bool) error {
	if len(blocks.Counts) != size || blocks.Offsets != nil && len(blocks.Offsets) != size {
		return fmt.Errorf("%d counts and %d offsets for %d ranks", len(blocks.Counts), len(blocks.Offsets), size)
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
		if rank == own {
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

func checkDisjoint(blocks *Layout) error {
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
	if op.Dst.Type != op.Src.Type {
		return fmt.Errorf("dst is %v and src is %v", op.Dst.Type, op.Src.Type)
	}
	if dst.count != src.count {
		return fmt.Errorf("this rank's part has %d elements in dst (of length %d) and %d in src (of length %d)",
			dst.count, op.Dst.Length, src.count, op.Src.Length)
	}
	if !overlaps {
		return nil
	}
	to, from, size := uintptr(op.Dst.Data), uintptr(op.Src.Data), op.Dst.Type.Size()
	inPlace := to+uintptr(dst.start*size) == from+uintptr(src.start*size)
	if inPlace && op.Kind == AllToAllV {
		inPlace = to == from && op.DstBlocks.Equal(&op.SrcBlocks)
	}
	if inPlace && op.Kind == ReduceScatterV && op.SrcBlocks.Offsets != nil {
		return checkDisjoint(&op.SrcBlocks) // one of them is written
	}
	if !inPlace {
		return errors.New("dst and src overlap, but not as in an in-place call")
	}
	return nil
}

// describeBlocks gives a V form its layouts, and the count on which all ranks agree.
func describeBlocks(op *Op, dst, src *side, checked *Checked) {
	if dst.Role == Blocked {
		checked.Dst = op.DstBlocks
	}
	if src.Role == Blocked {
		checked.Src = op.SrcBlocks
	}
	if checked.Count = int64(dst.total + src.total); op.Kind.Pairwise() {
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
