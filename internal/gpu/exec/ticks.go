package exec

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// This file keeps the ranks of a host in lockstep. Each has a flag in shared memory, with the protocol of gpu/lockstep.go.
// Where kernels can go in lockstep by themselves, the same value also goes to every rank's window.

// tickCount selects one of a rank's two counts of ticks. The mapped algorithm has its own, since
// only its launcher has a kernel with which to raise the flags in the windows.
type tickCount int

const (
	windowTicks tickCount = iota
	mappedTicks
	tickCounts
)

// awaitHost returns a turn that is Done if all the other ranks of the host have finished that many ticks.
// Unless signature is 0, they must have done so in the collective that has it.
func (x *Executor) awaitHost(count tickCount, ticks, signature uint32) engine.Turn {
	x.awaited = x.awaited[:0]
	for _, p := range x.peers {
		if p == x.self {
			continue
		}
		switch flag := p.shared.flag(count); {
		case flag.Lead(ticks) < 0:
			x.awaited = append(x.awaited, p.rank)
		case flag.Lead(ticks) == 0 && signature != 0 && flag.Signature() != signature:
			const detail = "their collectives on device memory differ, or come after different collectives on host memory"
			notice := &failure.Notice{Cause: failure.Mismatched, Rank: x.config.Rank, Other: p.rank, Detail: detail}
			return engine.Turn{Failure: notice, Symptom: true}
		}
	}
	if len(x.awaited) == 0 {
		return engine.Turn{Done: true}
	}
	turn := x.wait()
	turn.Awaited = x.awaited
	return turn
}

// flagsIn returns the address of this rank's flag in each of the host's windows.
func (x *Executor) flagsIn(windows []gpu.Pointer) []gpu.Pointer {
	flags := make([]gpu.Pointer, len(windows))
	for i, window := range windows {
		flags[i] = gpu.FlagIn(window, x.config.Topology.Index(x.config.Rank))
	}
	return flags
}

// kernelsHaveRunAhead reports whether the fast path has run ticks of collectives that the engine has not ended.
func (x *Executor) kernelsHaveRunAhead() bool {
	return x.paths.lockstep && x.self.shared.flag(windowTicks).Lead(x.ticks[windowTicks]) > 0
}

// awaitReaders gives the other ranks of the host some time to finish the last collective, in which they read this rank's window.
func (x *Executor) awaitReaders() {
	began := time.Now()
	for x.config.Failure() == nil && time.Since(began) < x.config.Silence && !x.awaitHost(windowTicks, x.ticks[windowTicks], 0).Done {
		time.Sleep(100 * time.Microsecond)
	}
}
