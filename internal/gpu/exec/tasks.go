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

// fillTask gives a task the operands of a step. It needs each rank's factor only for a ScaledSum.
func fillTask(t *gpu.Task, step *plan.Step, call *operation.Call, factors []float64, address func(plan.Place) gpu.Pointer) {
	*t = gpu.Task{Limit: uint64(step.Width), Inputs: t.Inputs[:0], Outputs: t.Outputs[:0], Weights: t.Weights[:0]}
	for place := range step.Sources {
		t.Inputs = append(t.Inputs, address(place))
	}
	for place := range step.Outputs {
		t.Outputs = append(t.Outputs, address(place))
	}
	if step.Action != plan.Reduce {
		return
	}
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

// templateTasks returns the tasks of a plan within one host, in a form that stands for all ticks and for any buffers.
func templateTasks(p *plan.Plan, call *operation.Call, windows []gpu.Pointer) []gpu.Task {
	firstRound := addresses{windows: windows}
	variations := map[plan.Space]gpu.Variation{plan.Src: gpu.InSrc, plan.Dst: gpu.InDst, plan.Slot: gpu.InSlot}
	tasks := make([]gpu.Task, len(p.Tasks()))
	for i := range tasks {
		step := &p.Tasks()[i]
		fillTask(&tasks[i], step, call, nil, func(place plan.Place) gpu.Pointer {
			return gpu.Pointer(gpu.Varying(variations[place.Space], step.Lag, uint64(firstRound.of(p, place, 0))))
		})
		tasks[i].Size = gpu.Varying(gpu.Remaining, step.Lag, uint64(step.Left))
	}
	return tasks
}

// kernelFor returns the task kernel that a call needs.
func kernelFor(call *operation.Call) gpu.Kernel {
	if call.Kind.Reduces() {
		return gpu.Kernel{Family: gpu.ReduceFamily, Type: call.Type}
	}
	return gpu.Kernel{Family: gpu.CopyFamily}
}
