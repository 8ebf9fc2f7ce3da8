package operation

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// side is what Check has learnt of one of an operation's two buffers. All its numbers count elements.
type side struct {
	Role
	start, count int // of this rank's block
	total        int // in all the blocks of a vector kind
}

// Check says what is wrong with op on rank own of size ranks. If nothing is, it fills in checked, which must be zero.
//
// It is the one argument checker, and runs before the fast paths too, where a whole AllReduce takes some 200 ns.
// So an operation on whole buffers passes with no further call, and only AllToAll, which has no whole buffer, needs a division.
func (op *Op) Check(own, size int, checked *Checked) error {
	kind := op.Kind
	if kind == None || uint(op.Rank) >= uint(size) || op.Tag < 0 || op.AnySource && op.Dst.Device != 0 {
		return op.envelopeError(size)
	}
	dstRole, srcRole := op.Roles(own)
	dst, src := side{Role: dstRole}, side{Role: srcRole}
	if !dst.takeWhole(&op.Dst) {
		if err := dst.check(op, own, size, &op.Dst, &op.DstBlocks, op.Src.Length); err != nil {
			return fmt.Errorf("dst: %w", err)
		}
	}
	if !src.takeWhole(&op.Src) {
		if err := src.check(op, own, size, &op.Src, &op.SrcBlocks, dst.count); err != nil {
			return fmt.Errorf("src: %w", err)
		}
	}

	dstBytes, srcBytes := op.Dst.Size(), op.Src.Size()
	checked.Kind = kind
	checked.Bytes = max(dstBytes, srcBytes)
	if dst.Role != Unused {
		checked.Type, checked.Count, checked.Out = op.Dst.Type, int64(dst.count), op.Dst.Data
	}
	if src.Role != Unused {
		checked.Type, checked.Count, checked.In = op.Src.Type, int64(src.count), op.Src.Data
	}
	if dst.Role != Unused && src.Role != Unused {
		if op.Dst.Type != op.Src.Type || dst.count != src.count {
			return op.pairError(&dst, &src)
		}
		checked.InPlace = overlap(op.Dst.Data, dstBytes, op.Src.Data, srcBytes)
		sameWhole := dst.Role|src.Role == Whole && op.Dst.Data == op.Src.Data
		if checked.InPlace && !sameWhole {
			if err := op.checkInPlace(&dst, &src); err != nil {
				return err
			}
		}
	}

	if kind.PointToPoint() {
		checked.Peer, checked.Tag = op.Rank, op.Tag
	} else {
		checked.Root = int16(op.Rank)
	}
	if op.AnySource {
		checked.Peer, checked.Source = AnySource, op.Source
	}
	if kind.Vector() {
		op.describeBlocks(&dst, &src, checked)
	}
	if kind.Reduces() {
		checked.Op, checked.Factor = op.Reduction.Decode()
		if checked.Op == reduce.ScaledSum || !checked.Op.Accepts(checked.Type) {
			if err := checkReduction(checked.Op, checked.Factor, checked.Type); err != nil {
				return err
			}
		}
	}
	if !op.Quantization.Exact() {
		checked.Quantization = op.Quantization
		return checked.checkQuantization(size)
	}
	return nil
}

// envelopeError says which of an operation's kind, rank and tag is bad.
func (op *Op) envelopeError(size int) error {
	switch {
	case op.Kind == None:
		return errors.New("use a function such as AllReduce to make an Op")
	case op.Rank < 0 || op.Rank >= size:
		return fmt.Errorf("rank %d is not in this communicator of %d", op.Rank, size)
	case op.Tag < 0:
		return fmt.Errorf("tag %d is negative", op.Tag)
	}
	return errors.New("a receive from any rank takes only host memory: name the peer, or receive on the host and copy")
}

// takeWhole accepts a buffer that is unused, or is valid and one block. It reports false for any other.
func (s *side) takeWhole(b *memory.View) bool {
	if s.Role == Whole && b.Type != elem.None && b.Valid() {
		s.count = b.Length
		return true
	}
	return s.Role == Unused
}

// check handles a buffer that takeWhole has not accepted. If its blocks have the likely count, that spares a division.
func (s *side) check(op *Op, own, size int, b *memory.View, blocks *Layout, likely int) error {
	overflow, product := bits.Mul64(uint64(likely), uint64(size))
	switch {
	case b.Type == elem.None:
		return errors.New("the zero Buffer has no type")
	case b.Data == nil && b.Length > 0:
		return fmt.Errorf("a buffer of %d elements is at address NULL", b.Length)
	case !b.Valid():
		return fmt.Errorf("%d elements at address %p", b.Length, b.Data)
	case op.Kind.Vector():
		return s.checkBlocks(own, size, b.Length, blocks, b == &op.Dst)
	case overflow == 0 && product == uint64(b.Length):
		s.count = likely
	case b.Length%size == 0:
		s.count = b.Length / size
	default:
		return fmt.Errorf("%d elements do not divide among %d ranks", b.Length, size)
	}
	s.start = s.count * own
	return nil
}

// checkBlocks checks that the blocks of a vector kind fit in their buffer, and that those which are written do not overlap.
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
		inOrder = inOrder && start >= end
		end = start + count
		s.total += count
	}
	if isDst && !inOrder {
		return checkDisjoint(blocks)
	}
	return nil
}

// rankLists lets checkDisjoint sort without allocating.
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

// pairError says how an operation's two buffers disagree.
func (op *Op) pairError(dst, src *side) error {
	if op.Dst.Type != op.Src.Type {
		return fmt.Errorf("dst is %v and src is %v", op.Dst.Type, op.Src.Type)
	}
	return fmt.Errorf("this rank's part has %d elements in dst (of length %d) and %d in src (of length %d)",
		dst.count, op.Dst.Length, src.count, op.Src.Length)
}

// checkInPlace checks that two buffers which overlap have this rank's block at the same address.
func (op *Op) checkInPlace(dst, src *side) error {
	to, from, size := uintptr(op.Dst.Data), uintptr(op.Src.Data), op.Dst.Type.Size()
	inPlace := to+uintptr(dst.start*size) == from+uintptr(src.start*size)
	if inPlace && op.Kind.Vector() && src.Role == Blocked {
		switch {
		case dst.Role == Blocked: // each block is both read and written
			inPlace = to == from && op.DstBlocks.Equal(&op.SrcBlocks)
		case op.Kind.Reduces() && op.SrcBlocks.Offsets != nil: // the result overwrites one of the source's blocks
			return checkDisjoint(&op.SrcBlocks)
		}
	}
	if !inPlace {
		return errors.New("dst and src overlap, but not as in an in-place call")
	}
	return nil
}

// describeBlocks gives a vector kind its layouts, and the count on which all ranks agree.
func (op *Op) describeBlocks(dst, src *side, checked *Checked) {
	if dst.Role == Blocked {
		checked.Dst = op.DstBlocks
	}
	if src.Role == Blocked {
		checked.Src = op.SrcBlocks
	}
	if op.Kind.Pairwise() {
		checked.Count = 0
		checked.Own = max(dst.count, src.count)
	} else {
		checked.Count = int64(dst.total + src.total)
	}
}

func checkReduction(op reduce.Op, factor float64, typ elem.Type) error {
	switch {
	case !op.Accepts(typ):
		return fmt.Errorf("the reduction %v does not apply to %v", op, typ)
	case op != reduce.ScaledSum:
	case math.IsNaN(factor) || math.IsInf(factor, 0):
		return errors.New("the reduction is unknown, or a ScaledSum whose factor is not finite")
	case !typ.IsFloat() && (factor != math.Trunc(factor) || math.Abs(factor) > 1<<53):
		return fmt.Errorf("a ScaledSum of %v needs a whole factor within ±2^53, not %g", typ, factor)
	}
	return nil
}

// FillRecord sets r to the record of the operation with that number, whose Digest is the tag.
// It writes in place, because building a record and then copying it stalls the processor for long enough to show in a small Send.
func (c *Checked) FillRecord(r *Record, seq uint64) {
	r.Call = c.Call
	r.Seq = seq
	r.Digest = uint64(c.Tag)
}
