package exec

import (
	"math"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// jobWriter writes the job of a reduce or copy kernel, in the format of struct Job in cuda/kernels/launch.cuh:
//
//	job:  number of tasks, reduction, number of weights, the weights, the tasks
//	task: bytes, number of inputs, number of outputs, the inputs' addresses, the outputs' addresses
//
// A task reduces its inputs, or copies its one input, to each of its outputs.
type jobWriter struct{ words []uint64 }

const (
	taskCountWord   = 0
	weightCountWord = 2
	taskHeaderWords = 3
	copyTaskWords   = taskHeaderWords + 2 // a task with one input and one output
	recvJobWords    = gpu.JobHeaderWords + copyTaskWords

	// tile is about how many bytes a thread block moves at a time.
	tile = 16 << 10
)

// jobWords returns an upper bound on the length of the job that this rank writes for an operation.
func (x *Executor) jobWords(op *engine.Op) int {
	n := len(x.peers)
	switch {
	case op.Kind == operation.Recv:
		return recvJobWords
	case op.Kind == operation.Send || !x.isLauncher():
		return 0
	}
	switch blockedSides(op.Kind) {
	case 2: // a copy for each pair of ranks
		return gpu.JobHeaderWords + n*n*copyTaskWords
	case 1: // the weights, and for each rank a task with n inputs and one output, or the reverse
		return gpu.JobHeaderWords + n + n*(taskHeaderWords+1+n)
	default: // the weights, and one task with n inputs and n outputs
		return gpu.JobHeaderWords + n + taskHeaderWords + 2*n
	}
}

// newJobWriter starts a job in pinned memory that is long enough for it.
func newJobWriter(job []uint64, op reduce.Op) jobWriter {
	return jobWriter{append(job[:0:len(job)], 0, uint64(op), 0)}
}

// addWeight gives the next input its factor in a ScaledSum. All weights must come before the first task.
func (w *jobWriter) addWeight(factor float64, typ elem.Type) {
	weight := uint64(int64(factor))
	if typ.IsFloat() {
		weight = math.Float64bits(factor)
	}
	w.words = append(w.words, weight)
	w.words[weightCountWord]++
}

// addTask adds a task, unless it would write nothing.
func (w *jobWriter) addTask(bytes int, inputs, outputs []gpu.Pointer) {
	if bytes == 0 || len(outputs) == 0 {
		return
	}
	w.words = append(w.words, uint64(bytes), uint64(len(inputs)), uint64(len(outputs)))
	for _, list := range [...][]gpu.Pointer{inputs, outputs} {
		for _, address := range list {
			w.words = append(w.words, uint64(address))
		}
	}
	w.words[taskCountWord]++
}
