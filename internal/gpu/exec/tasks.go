package exec

import (
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// This file turns the steps of a plan into tasks for the GPU.

// addresses says where the spaces of a plan lie, in this process.
type addresses struct {
	src, dst, ring gpu.Pointer
	// These are by local rank, and are 0 for what the plan does not use.
	windows, mappedSrc, mappedDst []gpu.Pointer
}

// of returns the address of a place in a round.
func (a *addresses) of(p *plan.Plan, place plan.Place, round int) gpu.Pointer {
	var start gpu.Pointer
	offset := round * p.Stride
	switch place.Space {
	case plan.Src:
		start = a.src
	case plan.Dst:
		start = a.dst
	case plan.MappedSrc:
		start = a.mappedSrc[place.Owner]
	case plan.MappedDst:
		start = a.mappedDst[place.Owner]
	case plan.Scratch:
		start, offset = a.ring, round%p.Depth*p.Scratch
	default:
		start, offset = a.windows[place.Owner]+gpu.WindowHeaderSize, round%plan.WindowSlots*plan.WindowSlotSize
	}
	return start + gpu.Pointer(offset+place.Offset)
}

// fillTask gives a task the operands of a step of a plan. It needs each rank's factor only for a ScaledSum.
func (x *Executor) fillTask(t *gpu.Task, p *cachedPlan, step *plan.Step, factors []float64, address func(plan.Place) gpu.Pointer) {
	*t = gpu.Task{Limit: uint64(step.Width), Inputs: t.Inputs[:0], Outputs: t.Outputs[:0], Weights: t.Weights[:0]}
	for place := range step.Sources {
		t.Inputs = append(t.Inputs, address(place))
	}
	for place := range step.Outputs {
		t.Outputs = append(t.Outputs, address(place))
	}
	if step.Residual.Space != plan.Nowhere {
		t.Outputs = append(t.Outputs, address(step.Residual))
	}
	switch step.Action {
	case plan.Reduce:
		setReduction(t, step, &p.call, factors)
	case plan.Pack, plan.Unpack:
		x.setQuantization(t, step, &p.call, factors)
	case plan.Clear: // a sum of nothing, for whichever kernel the plan has
		t.Op, t.Type, t.Bits = reduce.Sum, p.call.Type, p.Bits
	}
}

// setReduction makes a task an exact reduction.
func setReduction(t *gpu.Task, step *plan.Step, call *operation.Call, factors []float64) {
	t.Op, t.Type = call.Op, call.Type
	// An average of averages counts each by its number of ranks, and a ScaledSum applies each factor once.
	for _, input := range step.Inputs {
		switch {
		case call.Op == reduce.Avg:
			t.Weights = append(t.Weights, uint64(input.Ranks))
		case call.Op != reduce.ScaledSum:
		case input.Origin == plan.Partial:
			t.Weights = append(t.Weights, gpu.Weight(1, call.Type))
		default:
			t.Weights = append(t.Weights, gpu.Weight(factors[input.Origin], call.Type))
		}
	}
}

// The gain of a residual is at most the number of ranks.
const _ = uint(gpu.MaxGain - operation.MaxQuantizedRanks)

// setQuantization makes a task pack or unpack.
func (x *Executor) setQuantization(t *gpu.Task, step *plan.Step, call *operation.Call, factors []float64) {
	t.Op, t.Type = reduce.Sum, call.Type
	t.Bits, t.Gain = call.Bits, int(plan.ResidualGain(call.Op, x.size()))
	t.ReadsRuns, t.WritesRun = step.Inputs[0].Packed, step.To.Packed
	if t.ReadsRuns {
		return
	}
	t.Op = reduce.ScaledSum
	for i := range step.Inputs {
		weight := plan.PackWeight(call.Op, x.size(), factors, &step.Inputs[i])
		t.Weights = append(t.Weights, gpu.Weight(float64(weight), call.Type))
	}
}

// templateTasks returns the tasks of a plan within one host, in a form that stands for all ticks and for any buffers.
func (x *Executor) templateTasks(p *cachedPlan, windows []gpu.Pointer) []gpu.Task {
	firstRound := addresses{windows: windows}
	variations := map[plan.Space]gpu.Variation{plan.Src: gpu.InSrc, plan.Dst: gpu.InDst, plan.Slot: gpu.InSlot}
	tasks := make([]gpu.Task, len(p.Tasks()))
	for i := range tasks {
		step := &p.Tasks()[i]
		x.fillTask(&tasks[i], p, step, nil, func(place plan.Place) gpu.Pointer {
			return gpu.Pointer(gpu.Varying(variations[place.Space], step.Lag, uint64(firstRound.of(p.Plan, place, 0))))
		})
		tasks[i].Size = gpu.Varying(gpu.Remaining, step.Lag, uint64(step.Left))
	}
	return tasks
}

// kernelFor returns the task kernel that a call needs.
func (x *Executor) kernelFor(shape *operation.Shape) gpu.Kernel {
	switch {
	case x.config.Planner.Quantizes(shape):
		return gpu.Kernel{Family: gpu.ReduceFamily, Quantizes: true}
	case shape.Kind.Reduces():
		return gpu.Kernel{Family: gpu.ReduceFamily, Type: shape.Type}
	}
	return gpu.Kernel{Family: gpu.CopyFamily}
}
