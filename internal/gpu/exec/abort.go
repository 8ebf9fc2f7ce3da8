package exec

import (
	"errors"
	"time"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
)

// The abort flag lets a rank take its buffers back from kernels that other processes on its GPU have queued.
//
// A launcher sets a running byte before it posts a job, and its kernel then reads the flag. A rank sets the flag and then
// reads the running bytes. So either the kernel sees the flag and touches nothing, or the rank sees the job and waits for it.
// A kernel reads the flag once and not for each tile, because reads of one line of host memory are served in turn, at a microsecond each.

// teardownTime bounds how long the driver takes to kill the kernels of a process that has died.
const teardownTime = time.Second

// abortKernels returns once no kernel of this communicator can touch a buffer any more. It needs nothing from the other
// processes, because a GPU finishes a running kernel even if the process that launched it is stopped.
func (x *Executor) abortKernels() {
	for _, p := range x.peers {
		if p.shared != nil {
			p.shared.abort.Store(1)
		}
	}
	if x.kernelsAborted {
		return
	}
	// A kernel that is killed with its process leaves its running byte set, and so does one that cannot start. So the
	// wait needs a limit. A kernel that starts after it finds the flag set.
	began, cause := time.Now(), x.config.Failure()
	for _, p := range x.peers {
		limit := max(x.config.Silence, teardownTime)
		if cause != nil && cause.Cause == failure.Died && cause.Rank == p.rank {
			limit = teardownTime
		}
		for p.shared != nil && p.shared.running.Any() {
			time.Sleep(time.Millisecond)
			if time.Since(began) > limit {
				x.config.Log.Warn("tutti: taking a kernel that has not ended for dead", "rank", x.config.Rank, "launched_by", p.rank)
				break
			}
		}
	}
	x.kernelsAborted = true
}

// abortFlagSet reports whether a kernel of this rank that has ended may have skipped its work.
func (x *Executor) abortFlagSet() bool {
	return x.self.shared != nil && x.self.shared.abort.Load() != 0
}

// abortedTurn fails a program that has found the abort flag set. The notice of the real cause is on its way.
func (x *Executor) abortedTurn() engine.Turn {
	return engine.Turn{Failure: x.gpuFailure(errors.New("a rank took its buffers back")), Symptom: true}
}
