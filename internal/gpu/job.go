package gpu

import (
	"math"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/quant"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// A job is the work that a task kernel does between two barriers. It is a list of words, which cuda/kernels/job.cuh reads:
//
//	job:  its length, the number of flags and the job's traits, the flags' value, the tasks, the addresses of the flags
//	task: two sizes, of which the lesser counts; its form; the inputs' addresses; the outputs' addresses; the weights
//	form: the number of inputs and that of outputs in 16 bits each, and then the type and the reduction in 8 bits each
//
// The top 16 bits of a form are for the kernel that quantises. They hold three traits, a spare bit, and the gain.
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

// These traits of a quantising task lie in its form, below its gain.
const (
	fourBits = 1 << (48 + iota)
	readsRuns
	writesRun
	gainShift = 52

	// MaxGain is the largest gain that a form can hold.
	MaxGain = 1<<(64-gainShift) - 1
)

// Task reduces its inputs, or copies its one input, to each of its outputs.
// A copy leaves out its first output if that is also its input. A Sum of no inputs writes zeros.
type Task struct {
	Size, Limit     uint64 // the task takes the lesser of the two, in bytes
	Op              reduce.Op
	Type            elem.Type
	Inputs, Outputs []Pointer
	Weights         []uint64 // one for each input, if the reduction has weights
	WithinGPU       bool     // neither the host nor another GPU reads the outputs
	Quantization
}

// Quantization makes a task do what a [quant.Job] does, unless Bits is 0. The task is then a Sum or a ScaledSum,
// and its size counts the bytes of its elements. A run of blocks must be aligned to 16 bytes.
type Quantization struct {
	Bits      quant.Bits
	ReadsRuns bool // the inputs are runs of blocks
	WritesRun bool // so is the first output, and a second is the residual
	Gain      int  // of the residual
}

// traits returns the top of a task's form.
func (q *Quantization) traits() uint64 {
	form := uint64(q.Gain) << gainShift
	if q.Bits == 4 {
		form |= fourBits
	}
	if q.ReadsRuns {
		form |= readsRuns
	}
	if q.WritesRun {
		form |= writesRun
	}
	return form
}

// kernel returns the kernel that the task needs. Any other task kernel can stand in for the one that only copies.
func (t *Task) kernel() Kernel {
	switch {
	case t.Op == reduce.None:
		return Kernel{Family: CopyFamily}
	case t.Bits != 0:
		return Kernel{Family: ReduceFamily, Quantizes: true}
	}
	return Kernel{Family: ReduceFamily, Type: t.Type}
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
	form := uint64(len(t.Inputs)) | uint64(len(t.Outputs))<<16 | uint64(t.Type)<<32 | uint64(t.Op)<<40 | t.traits()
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
