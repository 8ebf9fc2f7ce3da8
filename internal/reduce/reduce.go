package reduce

import (
	"fmt"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// Op is a way to combine elements. Its value is part of the wire format.
type Op uint8

// The reductions. None marks a call that does not reduce.
const (
	None Op = iota
	Sum
	Prod
	Min
	Max
	Avg       // Σ weight·input / Σ weight
	ScaledSum // Σ weight·input
	And
	Or
	Xor

	// Limit is one past the last reduction.
	Limit
)

func (op Op) String() string {
	if op >= Limit {
		return fmt.Sprintf("reduction(%d)", uint8(op))
	}
	return [Limit]string{"none", "Sum", "Prod", "Min", "Max", "Avg", "ScaledSum", "And", "Or", "Xor"}[op]
}

// Weighted reports whether op reads Job.Weights.
func (op Op) Weighted() bool { return op == Avg || op == ScaledSum }

// Accepts reports whether op is defined on t.
func (op Op) Accepts(t elem.Type) bool {
	return op != None && op < Limit && (op < And || !t.IsFloat())
}

// Job is one reduction. An output may be one of the inputs, but must not
// overlap any in another way. No alignment is needed.
type Job struct {
	Op     Op
	Type   elem.Type
	Size   int // bytes in each input and output
	Inputs []unsafe.Pointer
	// Weights has one entry per input if Op is Weighted. An integer average
	// ignores them: it is exact only over the original inputs.
	Weights   []float64
	Out       unsafe.Pointer
	SecondOut unsafe.Pointer // a second output, or nil
	// NonTemporal asks that Out be written with non-temporal stores, and SecondNonTemporal asks that for SecondOut.
	NonTemporal, SecondNonTemporal bool

	vector vectorJob // kept in the Job, because a local variable would escape to the heap
}

// Run does the reduction. A vector kernel takes as much as it can, and a portable one takes the rest.
func (j *Job) Run() {
	if j.Size <= smallSum && j.Op == Sum && j.SecondOut == nil && j.sumSmall() {
		return
	}
	vector := vectorKernels[j.Type][j.Op]
	done := 0
	if vector != nil && j.Size >= vectorBlock {
		done = j.runVector(vector)
	}
	if done < j.Size {
		j.runPortable(done, j.Size)
	}
}

// Reset drops the job's pointers, so that a job kept for reuse keeps no buffer alive.
func (j *Job) Reset() {
	for i := range j.Inputs {
		j.Inputs[i] = nil
	}
	j.Inputs = j.Inputs[:0]
	j.Weights = j.Weights[:0]
	j.Out, j.SecondOut = nil, nil
	j.vector.out, j.vector.secondOut = nil, nil
}

// divisor returns what a weighted sum is divided by: the total weight for Avg, and otherwise 1.
func (j *Job) divisor() float64 {
	if j.Op != Avg {
		return 1
	}
	total := 0.0
	for _, w := range j.Weights {
		total += w
	}
	return total
}
