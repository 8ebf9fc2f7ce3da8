package reduce

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// vectorBlock is the number of bytes that vector kernels need at a time.
const vectorBlock = 128

// A vectorKernel reduces the bytes [from, to) of a job and returns where it
// stopped. A weighted one stops early, before a result that is not finite.
type vectorKernel func(job *[7]uint64, from, to int) int

// vectorJob is the seven words of a Job that the assembly reads. gen/main.go has their offsets.
type vectorJob struct {
	inputs      *unsafe.Pointer
	count       int
	weights     *float64
	divisor     float64
	out         unsafe.Pointer
	secondOut   unsafe.Pointer
	nonTemporal int
}

// The bits of vectorJob.nonTemporal.
const (
	outNonTemporal = 1 << iota
	secondNonTemporal
)

// vectorAlignment is the alignment that a non-temporal store of a vector needs.
const vectorAlignment = 32

// vectorKernels holds the kernels that this processor can run. It is written only at start-up.
var vectorKernels [elem.Limit][Limit]vectorKernel

// runVector reduces all the whole blocks of the job, and returns their size. Where the kernel stops early, the portable
// code finishes that block.
func (j *Job) runVector(kernel vectorKernel) int {
	j.vector = vectorJob{
		inputs: unsafe.SliceData(j.Inputs), count: len(j.Inputs),
		weights: unsafe.SliceData(j.Weights), divisor: j.divisor(),
		out: j.Out, secondOut: j.SecondOut,
	}
	if j.NonTemporal && uintptr(j.Out)%vectorAlignment == 0 {
		j.vector.nonTemporal = outNonTemporal
	}
	if j.SecondNonTemporal && uintptr(j.SecondOut)%vectorAlignment == 0 {
		j.vector.nonTemporal |= secondNonTemporal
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

// Vectorised reports whether this processor runs the vector kernels.
func Vectorised() bool { return vectorCopy != nil }
