package engine

import (
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine/p2p"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// Program stands in for an operation on device memory. It has the engine run parts, and waits for the device in between.
// All parts carry the call signature of the operation itself, so that keeps its place in the order, is checked for
// mismatches, and fails like any other.
//
// Only the progress thread calls it. No method waits.
type Program interface {
	// Next is called whenever no part is running, until the program is done.
	Next() Turn
}

// Turn is what a program wants next. The zero Turn is to be asked again.
type Turn struct {
	// Arrived says that the stream has reached a collective. A part says that too, unless Early is set.
	Arrived bool
	// Early is the stream of a collective whose part runs before that has arrived. No replay may come before the collective.
	Early Stream
	Done  bool

	// Part is an operation on host memory. A message has Size bytes at its buffer, or else they pass through Pipeline.
	// A collective follows Plan if that is set, and Tasks then runs the tasks of a device plan.
	Part     *Op
	Size     int
	Pipeline p2p.Pipeline
	Plan     *plan.Plan
	Tasks    TaskRunner

	// Awaited lists the ranks that a collective is waiting for, if the engine cannot see that. It is valid until the next turn.
	Awaited []int

	Failure *failure.Notice
	// Symptom says that the failure only follows from another, whose notice is on its way.
	Symptom bool
}

// Stream is the stream of an operation on device memory.
type Stream interface {
	// Arrived reports whether the stream has reached the operation.
	Arrived() bool
}

// TaskRunner runs the tasks of a device plan, whose other steps the engine runs.
type TaskRunner interface {
	// Ring returns the pinned memory in which the plan's scratch space lies.
	Ring() unsafe.Pointer
	// Mirror returns nil unless the scratch space lies on the GPU, and the ring only stands for it.
	Mirror() transport.Mirror
	// RunTasks is called for a tick until its turn is Done. If the reduction is a ScaledSum, factors has that of each rank
	// from which the plan, or an earlier part, has had anything.
	RunTasks(tick int, factors []float64) Turn
}

// devicePollInterval is how long to sleep after waiting that long, since a device wakes nobody.
// The sleep adds about 3% to the wait at most, once that is long enough to matter.
func devicePollInterval(waited time.Duration) time.Duration {
	return min(max(waited/32, 20*time.Microsecond), time.Millisecond)
}

// nextTurn asks an operation's program what it wants, and reports a failure to h.
func (op *pendingOp) nextTurn(h *health) Turn {
	turn := op.Program.Next()
	op.inPart = turn.Part != nil
	h.hear(&turn)
	return turn
}

// hear takes a turn's failure, if it has one, as a suspicion.
func (h *health) hear(turn *Turn) {
	switch {
	case turn.Failure == nil:
	case !turn.Symptom:
		h.suspect(turn.Failure, 0)
	case turn.Failure.Cause == failure.Mismatched:
		h.suspectMismatch(turn.Failure)
	default:
		h.suspect(turn.Failure, causeWait)
	}
}

// runTasks has the device run the tasks of this tick, and reports whether it has.
func (it *interpreter) runTasks() bool {
	if it.endpoint.Busy() {
		it.endpoint.Transmit() // so that the CTS frames for this tick's receives do not wait for the device
	}
	turn := it.tasks.RunTasks(it.tick, it.factors)
	it.health.hear(&turn)
	it.awaited = turn.Awaited
	return turn.Done
}

// advanceOnDevice is advance for a plan whose tasks a device runs.
func (it *interpreter) advanceOnDevice() (moved, ended bool) {
	p := it.plan
	if !it.ranTasks {
		if moved, it.ranTasks = it.runSteps(p.FirstTask); it.ranTasks {
			it.ranTasks = it.runTasks()
		}
		if !it.ranTasks {
			return moved, false
		}
		it.step, moved = p.EndTask, true
	}
	sent, reached := it.runSteps(len(p.Steps))
	if round := it.tick - p.Depth + 1; !reached || round >= 0 && !it.transfersEnded(round) {
		return moved || sent, false
	}
	it.tick++
	it.step, it.ranTasks = 0, false
	if it.tick == p.Ticks() {
		it.unload()
	}
	return true, !it.loaded()
}
