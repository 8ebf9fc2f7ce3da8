// Package reduce combines any number of inputs, element by element, in one pass.
//
// Inputs are folded strictly from first to last, and narrow floats are rounded
// once, at the end. The vector kernels and the portable ones give the same bits.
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
	// NonTemporal writes Out past the cache, and StreamEcho Echo.
	NonTemporal, SecondNonTemporal bool

	vector vectorJob // here, because on the stack it would escape
}

// Run does the job.
func (j *Job) Run() {
	if j.Size <= fewBytes && j.Op == Sum && j.SecondOut == nil && j.sumFew() {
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
	j.Inputs, j.Weights, j.Out, j.SecondOut = j.Inputs[:0], j.Weights[:0], nil, nil
	j.vector.out, j.vector.echo = nil, nil
}

// vectorBlock is the number of bytes that vector kernels need at a time.
const vectorBlock = 128

// A vectorKernel reduces the bytes [from, to) of a job and returns where it
// stopped. A weighted one stops early, before a result that is not finite.
type vectorKernel func(job *[7]uint64, from, to int) int

// vectorJob is the seven words of a Job that the assembly reads. gen/main.go has their offsets.
type vectorJob struct {
	inputs  *unsafe.Pointer
	count   int
	weights *float64
	divisor float64
	out     unsafe.Pointer
	echo    unsafe.Pointer
	stream  int
}

// vectorKernels is filled at start-up with what the processor can run.
var vectorKernels [elem.Limit][Limit]vectorKernel

func (j *Job) runVector(kernel vectorKernel) int {
	j.vector = vectorJob{
		inputs: unsafe.SliceData(j.Inputs), count: len(j.Inputs),
		weights: unsafe.SliceData(j.Weights), divisor: j.divisor(),
		out: j.Out, echo: j.SecondOut,
	}
	if j.NonTemporal && uintptr(j.Out)%32 == 0 {
		j.vector.stream = 1
	}
	if j.SecondNonTemporal && uintptr(j.SecondOut)%32 == 0 {
		j.vector.stream |= 2
	}
	words := (*[7]uint64)(unsafe.Pointer(&j.vector))
	end := j.Size &^ (vectorBlock - 1)
	for at := kernel(words, 0, end); at < end; {
		next := at&^(vectorBlock-1) + vectorBlock
		j.runPortable(at, next)
		at = kernel(words, next, end)
	}
	return end
}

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

// Vectorised reports whether this processor runs the vector kernels.
func Vectorised() bool { return vectorCopy != nil }
