package operation

import (
	"math"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// AnySource is the peer of a checked Recv that takes a message from any rank.
const AnySource = -1

// Op describes an operation as its caller gave it. Nothing in it has been checked.
type Op struct {
	Kind                 Kind
	AnySource            bool // the operation is a Recv that names no peer
	Quantization         Quantization
	Dst, Src             memory.View
	Reduction            Reduction
	Rank                 int // the root of a collective, or the peer of a message
	Tag                  int
	Source               *int   // receives the sender's rank if AnySource is set; may be nil
	DstBlocks, SrcBlocks Layout // used only by vector kinds
}

// Descriptors views a list of tutti.Op as the descriptors that they wrap. It copies nothing.
//
// O must be tutti.Op, which this package cannot name. That type is a struct of its own, and is not defined by
// one here as tutti.Buffer is, because the conversion would cost each constructor two more copies of the descriptor.
func Descriptors[O any](ops []O) []Op {
	if unsafe.Sizeof(ops[0]) != unsafe.Sizeof(Op{}) { // the compiler settles this
		panic("operation: Descriptors takes only tutti.Op")
	}
	return *(*[]Op)(unsafe.Pointer(&ops))
}

// Roles returns what the operation does with its buffers on one rank.
func (op *Op) Roles(rank int) (dst, src Role) { return op.Kind.Roles(op.Rank == rank) }

// ClearUnused zeroes the arguments that the operation's kind does not take. It is
// for a front end whose callers fill in one struct for all kinds, and may leave anything there.
func (op *Op) ClearUnused() {
	dst, src := op.Kind.Roles(true)
	if dst == Unused {
		op.Dst = memory.View{}
	}
	if src == Unused {
		op.Src = memory.View{}
	}
	if !op.Kind.PointToPoint() {
		op.Tag = 0
		if !op.Kind.Rooted() {
			op.Rank = 0
		}
	}
}

// Checked is an operation whose arguments are valid for one rank.
type Checked struct {
	Shape
	Out, In   unsafe.Pointer // nil if the rank does not use that buffer
	Factor    float64        // this rank's factor in a ScaledSum
	Peer, Tag int
	Source    *int // receives the sender's rank if Peer is AnySource; may be nil
	Bytes     int  // the size of the larger buffer
}

// Reduction is a reduce.Op together with the factor of a ScaledSum, in one word.
//
// A ScaledSum is the bits of its factor, with those of the exponent inverted. Small numbers
// then stand for factors that are not finite, so they are free to stand for the other reductions.
type Reduction uint64

const exponentBits = 0x7ff << 52

// ScaledSum returns the reduction that multiplies this rank's elements by factor before the sum.
func ScaledSum(factor float64) Reduction {
	if math.IsNaN(factor) || math.IsInf(factor, 0) {
		factor = math.NaN()
	}
	return Reduction(math.Float64bits(factor) ^ exponentBits)
}

// Decode returns the reduction's operator, and its factor if that is reduce.ScaledSum.
func (r Reduction) Decode() (op reduce.Op, factor float64) {
	if r < Reduction(reduce.Limit) && r != Reduction(reduce.ScaledSum) {
		return reduce.Op(r), 0
	}
	return reduce.ScaledSum, math.Float64frombits(uint64(r) ^ exponentBits)
}
