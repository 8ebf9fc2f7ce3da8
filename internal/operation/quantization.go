package operation

import (
	"errors"
	"fmt"

	"github.com/tutti-ccl/tutti/internal/quant"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// Quantization says how a reduction rounds what crosses hosts. Its zero value is an exact reduction.
type Quantization struct {
	Bits quant.Bits
	// Feedback has the call overwrite its source with this rank's share of what the roundings lost.
	Feedback bool
}

// MaxQuantizedRanks is the most ranks among which a reduction can be quantised. A slot of the staging buffer
// then holds one block of float32 for each.
const MaxQuantizedRanks = 2048

// QuantizeTo sets the number of bits. Check refuses a number that the format does not have, such as 0.
func (q *Quantization) QuantizeTo(bits int) {
	const invalid = 255
	q.Bits = invalid
	if bits > 0 && bits < invalid {
		q.Bits = quant.Bits(bits)
	}
}

// Exact reports whether the call has asked for no quantisation.
func (q Quantization) Exact() bool { return q == Quantization{} }

func (q Quantization) describe() string {
	if q.Feedback {
		return fmt.Sprintf("quantised to %d bits with error feedback", q.Bits)
	}
	return fmt.Sprintf("quantised to %d bits", q.Bits)
}

// checkQuantization says why a call that is otherwise valid cannot be quantised as it asks.
func (c *Checked) checkQuantization(size int) error {
	switch {
	case c.Bits == 0:
		return errors.New("error feedback applies only to a quantised reduction")
	case !c.Bits.Valid():
		return errors.New("a reduction can be quantised only to 8 or 4 bits")
	case !c.Kind.Reduces() || c.Kind.Rooted():
		return errors.New("only AllReduce and ReduceScatter can be quantised")
	case !quant.Accepts(c.Type):
		return fmt.Errorf("only float32, bfloat16 and float16 can be quantised, not %v", c.Type)
	case c.Op != reduce.Sum && !c.Op.Weighted():
		return fmt.Errorf("only Sum, Avg and ScaledSum can be quantised, not %v", c.Op)
	case size > MaxQuantizedRanks:
		return fmt.Errorf("a reduction can be quantised among at most %d ranks, not %d", MaxQuantizedRanks, size)
	case !c.Feedback:
		return nil
	case c.Op == reduce.ScaledSum:
		return errors.New("error feedback applies only to Sum and Avg: scale the source instead")
	case c.InPlace:
		return errors.New("error feedback overwrites src, so dst must not overlap it")
	case c.Src.Offsets != nil:
		return checkDisjoint(&c.Src)
	}
	return nil
}
