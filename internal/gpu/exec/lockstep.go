package exec

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// This file is the fast path, on which one kernel runs a whole collective within a host, as gpu/lockstep.go describes.
// It opens once one collective has gone through the windows on the general path, which maps them.

// takesFastPath reports whether all the operations of a call can take the fast path, and if so plans them.
func (x *Executor) takesFastPath(ops []deviceOp) bool {
	if !x.inLockstep.Load() {
		return false
	}
	for i := range ops {
		ops[i].plan = x.fastPlan(&ops[i].Checked)
		if ops[i].plan == nil {
			return false
		}
	}
	return true
}

// fastPlan returns an operation's plan, with its template, or nil if the operation cannot take the fast path.
func (x *Executor) fastPlan(op *operation.Checked) *cachedPlan {
	needsExchange := op.Kind.Pairwise() || op.Op == reduce.ScaledSum
	needsLinks := x.config.Planner.Quantizes(&op.Shape) // its ranks act as hosts of their own
	if op.Kind.PointToPoint() || !op.Kind.MovesData() || needsExchange || needsLinks || x.isMapped(&op.Shape) {
		return nil
	}
	p := x.planOf(&op.Shape, 0)
	p.makeTemplate.Do(func() { p.template = x.newTemplate(p) })
	if p.template == nil {
		return nil
	}
	return p
}

// newTemplate returns the argument of a collective's kernel, less what differs between calls, or nil if its tasks do not fit.
func (x *Executor) newTemplate(of *cachedPlan) *gpu.Lockstep {
	shared, self := x.self.shared, x.config.Topology.Index(x.config.Rank)
	windows := make([]gpu.Pointer, len(x.peers))
	x.mu.Lock()
	for i, p := range x.peers {
		if p.window != nil { // otherwise the executor has closed, and the template is never used
			windows[i] = p.window.At
		}
	}
	x.mu.Unlock()
	argument := &gpu.Lockstep{
		Window: windows[self], Control: x.onGPU(unsafe.Pointer(&shared.control)), Log: x.onGPU(unsafe.Pointer(&shared.replays)),
		Stride: uint64(of.Stride), SlotSize: plan.WindowSlotSize, Rounds: uint32(of.Rounds), Ticks: uint32(of.Ticks()),
		Ranks: uint32(len(windows)), Self: uint32(self), Fingerprint: of.fingerprint,
	}
	if x.paths.oneContext {
		argument.OneContext = 1
	}
	flags := append(x.flagsIn(windows), x.onGPU(unsafe.Pointer(&shared.flags[windowTicks])))
	if !argument.SetTemplate(x.templateTasks(of, windows), flags) {
		return nil
	}
	return argument
}

// launchInLockstep queues the kernel of a collective on the fast path. If it is captured, replay is its number.
// The caller holds submitMu.
func (x *Executor) launchInLockstep(p *cachedPlan, op *operation.Checked, stream gpu.Stream, capture gpu.Capture, replay uint32) error {
	a := p.template // the driver copies it, and no other launch has it meanwhile
	a.Src, a.Dst = gpu.Pointer(uintptr(op.In)), gpu.Pointer(uintptr(op.Out))
	a.HostCollectives, a.Replay = x.hostCollectives.Load(), replay
	return x.sequence.Load().Launch(stream, capture, x.kernelFor(&op.Shape), min(blocksFor(p.rows), x.paths.linkBlocks), a)
}

// watcher is the program of a collective on the fast path. It follows the flag that the kernel raises.
type watcher struct {
	executor *Executor
	ticks    uint32
	arrived  bool // it is known that the next ticks are this collective's
	signed   bool
}

// Next implements engine.Program.
func (w *watcher) Next() engine.Turn {
	x := w.executor
	start := x.ticks[windowTicks]
	own := x.self.shared.flag(windowTicks) // before the log, in which a replay is entered before it raises the flag
	w.arrived = w.arrived || own.Lead(start) > 0 && !x.replayIsNext()
	switch {
	case !w.arrived:
		return x.wait()
	case own.Lead(start+w.ticks) >= 0:
		x.ticks[windowTicks] += w.ticks
		return engine.Turn{Arrived: true, Done: true}
	case !w.signed:
		w.signed = true
		return engine.Turn{Arrived: true}
	}
	if turn := x.awaitHost(windowTicks, uint32(own), own.Signature()); !turn.Done {
		return turn
	}
	return x.wait()
}
