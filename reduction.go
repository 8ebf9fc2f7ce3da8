package tutti

import (
	"fmt"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// Reduction is a way to combine the ranks' elements. Its numeric value means nothing.
//
// Every rank gets the same bits. Floats of 8 and 16 bits accumulate in float32.
// NaNs come out canonical, and integers wrap.
type Reduction uint64

// The reductions. See also [ScaledSum].
const (
	Sum  = Reduction(reduce.Sum)
	Prod = Reduction(reduce.Prod)
	Min  = Reduction(reduce.Min) // propagates NaN
	Max  = Reduction(reduce.Max) // propagates NaN
	Avg  = Reduction(reduce.Avg) // does not overflow on the way; of integers, truncates toward zero
	And  = Reduction(reduce.And) // bitwise, for integers
	Or   = Reduction(reduce.Or)  // bitwise, for integers
	Xor  = Reduction(reduce.Xor) // bitwise, for integers
)

// ScaledSum multiplies this rank's elements by factor, and sums over the ranks.
// Each rank may give its own factor. It must be finite, and whole for integer types.
func ScaledSum(factor float64) Reduction { return Reduction(operation.ScaledSum(factor)) }

func (r Reduction) String() string {
	op, factor := operation.Reduction(r).Decode()
	if op == reduce.ScaledSum {
		return fmt.Sprintf("%v(%g)", op, factor)
	}
	return op.String()
}
