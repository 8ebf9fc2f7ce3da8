package exec

import (
	"errors"
	"time"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
)

// The abort flag lets a rank take its buffers back from kernels that other processes have queued.
//
// A kernel sets its running word and then reads the flag. A rank sets the flag and then reads the running words. So
// either the kernel sees the flag and touches nothing, or the rank sees the kernel and waits for it. A kernel reads
// the flag once and not for each tile, because reads of one line of host memory are served in turn, at a microsecond each.

// registerAbortFlag makes this rank's abort flag accessible to the GPU, if that is needed and has not been done.
func (x *Executor) registerAbortFlag() (err error) {
	x.abortFlagMu.Lock()
	defer x.abortFlagMu.Unlock()
	if x.needsAbortFlag && x.abortFlag == 0 {
		x.abortFlag, err = x.device.Register(x.self.shared.kernelWords())
	}
	return err
}

// releaseAbortFlag unregisters the flag and releases the shared memory. It runs as a deferred free.
func (x *Executor) releaseAbortFlag() {
	x.abortFlagMu.Lock()
	defer x.abortFlagMu.Unlock()
	if x.abortFlag != 0 {
		x.device.Unregister(x.self.shared.kernelWords())
	}
	x.needsAbortFlag = false // so that a call which races with Close does not register memory that has gone
	x.config.Release()
}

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
	// A kernel that is killed with its process leaves its running word set, so the wait needs a limit.
	began, cause := time.Now(), x.config.Failure()
	for i, p := range x.peers {
		rank := x.config.Host[i]
		limit := max(x.config.Silence, teardownTime)
		if cause != nil && cause.Cause == failure.Died && cause.Rank == rank {
			limit = teardownTime
		}
		for p.shared != nil && p.shared.hasRunningKernel() {
			time.Sleep(time.Millisecond)
			if time.Since(began) > limit {
				x.config.Log.Warn("tutti: taking a kernel that has not ended for dead", "rank", x.config.Rank, "launched_by", rank)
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
