package gpu

import (
	"math"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// job writes what a kernel of the reduce or the copy family reads: the number of tasks, the reduction, the number
// of weights, the weights, and for each task its bytes, its numbers of inputs and of outputs, and their addresses.
type job struct{ words []uint64 }

const (
	jobHead  = 3
	taskHead = 3
	// tile is about what a block of threads moves at a time.
	tile = 16 << 10
)

// jobWords returns the most words that an operation's job can have.
func (m *Member) jobWords(op *engine.Op) int {
	switch n := len(m.Host); {
	case op.Kind == operation.Recv:
		return jobHead + taskHead + 2
	case op.Kind == operation.Send || !m.launches():
		return 0
	case in(allToAll, op.Kind):
		return jobHead + n*n*(taskHead+2)
	case in(dstBlocked|srcBlocked, op.Kind):
		return jobHead + n + n*(taskHead+1+n)
	default:
		return jobHead + n + taskHead + 2*n
	}
}

func (m *Member) launches() bool { return m.launchers != nil && m.launcherOf(m.Rank) == m.Rank }

func newJob(room []uint64, op reduce.Op) job {
	return job{append(room[:0:len(room)], 0, uint64(op), 0)}
}

// weigh gives the next input its factor. It comes before any task.
func (j *job) weigh(factor float64, typ elem.Type) {
	weight := uint64(int64(factor))
	if typ.IsFloat() {
		weight = math.Float64bits(factor)
	}
	j.words = append(j.words, weight)
	j.words[2]++
}

func (j *job) add(bytes int, inputs, outputs []Pointer) {
	if bytes == 0 || len(outputs) == 0 {
		return
	}
	j.words = append(j.words, uint64(bytes), uint64(len(inputs)), uint64(len(outputs)))
	for _, list := range [...][]Pointer{inputs, outputs} {
		for _, address := range list {
			j.words = append(j.words, uint64(address))
		}
	}
	j.words[0]++
}
