package reduce

import "unsafe"

// vectorBlock is the number of bytes that vector kernels need at a time.
const vectorBlock = 128

// A vectorKernel reduces the bytes [from, to) of a job, which are one or more whole blocks, and returns where it stopped.
// A weighted one stops early, before a result that is not finite.
type vectorKernel func(job *[7]uint64, from, to int) int

// vectorJob is the seven words of a Job that the assembly reads. gen/table has their offsets.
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

// A pairKernel sums the bytes [from, to) of two inputs. It costs less to call than a vectorKernel, and has no inner loop.
type pairKernel func(out, second, a, b *byte, from, to, nonTemporal int)

const (
	// cacheLine is the alignment that non-temporal stores need.
	cacheLine = 64
	// minAligned is the least size of a job that goes out of its way to that alignment. The portable code then takes both
	// ends, which adds about a tenth to the time at this size.
	minAligned = 32 << 10
)

// runVector reduces the job up to the end of its last whole block, and returns that offset. Where the kernel stops early,
// the portable code finishes that block.
func (j *Job) runVector(kernel vectorKernel) int {
	start, nonTemporal := 0, 0
	if j.NonTemporal || j.SecondNonTemporal {
		start, nonTemporal = j.alignStores()
	}
	end := start + (j.Size-start)&^(vectorBlock-1)
	if pair := kernels.pairs[j.Type]; pair != nil && len(j.Inputs) == 2 && j.Op == Sum {
		pair((*byte)(j.Out), (*byte)(j.SecondOut), (*byte)(j.Inputs[0]), (*byte)(j.Inputs[1]), start, end, nonTemporal)
		return end
	}
	v := &j.vector
	v.inputs, v.count = unsafe.SliceData(j.Inputs), len(j.Inputs)
	v.weights, v.divisor = unsafe.SliceData(j.Weights), j.divisor()
	v.out, v.secondOut, v.nonTemporal = j.Out, j.SecondOut, nonTemporal
	for at := start; at < end; {
		at = kernel((*[7]uint64)(unsafe.Pointer(v)), at, end)
		if at < end {
			next := at + vectorBlock - (at-start)%vectorBlock
			j.runPortable(at, next)
			at = next
		}
	}
	return end
}

// alignStores returns the offset at which the vector kernel starts, and which of its outputs can have the non-temporal
// stores that they ask for. If no such output starts at a cache line, as none from malloc does, it reduces the bytes
// before Out's next line.
func (j *Job) alignStores() (start, nonTemporal int) {
	nonTemporal = j.alignedAt(0)
	if nonTemporal != 0 || j.Size < minAligned || !j.NonTemporal {
		return 0, nonTemporal
	}
	start = int(-uintptr(j.Out) % cacheLine)
	if start%j.Type.Size() != 0 {
		return 0, 0
	}
	j.runPortable(0, start)
	return start, j.alignedAt(start)
}

// alignedAt returns the bits of the outputs that ask for non-temporal stores, and have a cache line at the offset.
func (j *Job) alignedAt(offset int) (nonTemporal int) {
	if j.NonTemporal && uintptr(unsafe.Add(j.Out, offset))%cacheLine == 0 {
		nonTemporal = outNonTemporal
	}
	if j.SecondNonTemporal && j.SecondOut != nil && uintptr(unsafe.Add(j.SecondOut, offset))%cacheLine == 0 {
		nonTemporal |= secondNonTemporal
	}
	return nonTemporal
}
