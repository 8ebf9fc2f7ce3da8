package gpu

import (
	"math"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// A job is the work that a task kernel does between two barriers. It is a list of words, which cuda/kernels/job.cuh reads:
//
//	job:  its length, the number of flags and the job's traits, the flags' value, the tasks, the addresses of the flags
//	task: two sizes, of which the lesser counts; its form; the inputs' addresses; the outputs' addresses; the weights
//	form: the number of inputs and that of outputs in 16 bits each, and then the type and the reduction in 8 bits each
//
// The kernel runs all the tasks at once, and then stores the value in each flag.
const (
	// JobHeaderWords is the length of a job's header.
	JobHeaderWords  = 3
	taskHeaderWords = 3
)

// These traits of a job lie in the upper half of its second word.
const (
	lastJob   = 1 << 32 // no other will follow, so its kernel need not stay
	withinGPU = 1 << 33 // only this GPU reads what it writes
)

// Task reduces its inputs, or copies its one input, to each of its outputs.
// A copy leaves out its first output if that is also its input.
type Task struct {
	Size, Limit     uint64 // the task takes the lesser of the two, in bytes
	Op              reduce.Op
	Type            elem.Type
	Inputs, Outputs []Pointer
	Weights         []uint64 // one for each input, if the reduction has weights
	WithinGPU       bool     // neither the host nor another GPU reads the outputs
}

// CopyTask returns the task that copies some bytes.
func CopyTask(dst, src Pointer, size int) *Task {
	return &Task{Size: uint64(size), Limit: uint64(size), Inputs: []Pointer{src}, Outputs: []Pointer{dst}}
}

// Weight returns the word for a factor of a ScaledSum. The weight of an input to an Avg is its number of ranks.
func Weight(factor float64, typ elem.Type) uint64 {
	if typ.IsFloat() {
		return math.Float64bits(factor)
	}
	return uint64(int64(factor))
}

// TaskWords returns an upper bound on the length of a task with that many inputs and outputs.
func TaskWords(inputs, outputs int) int { return taskHeaderWords + 2*inputs + outputs }

func (t *Task) appendTo(words []uint64) []uint64 {
	form := uint64(len(t.Inputs)) | uint64(len(t.Outputs))<<16 | uint64(t.Type)<<32 | uint64(t.Op)<<40
	words = appendPointers(append(words, t.Size, t.Limit, form), t.Inputs)
	return append(appendPointers(words, t.Outputs), t.Weights...)
}

// finishJob appends the addresses of the flags to a job's header and tasks, and fills in the header.
func finishJob(job []uint64, flags []Pointer, value uint64) []uint64 {
	job = appendPointers(job, flags)
	job[0], job[1], job[2] = uint64(len(job)), uint64(len(flags)), value
	return job
}

func appendPointers(words []uint64, addresses []Pointer) []uint64 {
	for _, address := range addresses {
		words = append(words, uint64(address))
	}
	return words
}
