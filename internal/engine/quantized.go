package engine

import (
	"github.com/tutti-ccl/tutti/internal/plan"
)

// quantize runs a step that packs or unpacks.
func (it *interpreter) quantize(step *plan.Step, round, size int) {
	job := &it.quantJob
	job.Bits, job.Type = it.plan.Bits, it.signature.Type
	job.Count = size / it.plan.ElementSize
	job.Packed = step.Inputs[0].Packed
	job.Out, job.NonTemporal = it.address(&step.To, round), step.NonTemporal
	for i := range step.Inputs {
		input := &step.Inputs[i]
		job.Inputs = append(job.Inputs, it.address(&input.Place, round))
		if !job.Packed {
			job.Weights = append(job.Weights, plan.PackWeight(it.signature.Op, it.size, it.factors, input))
		}
	}
	if step.AlsoTo.Space != plan.Nowhere {
		job.SecondOut = it.address(&step.AlsoTo, round)
	}
	if step.Residual.Space != plan.Nowhere {
		job.Residual, job.Gain = it.address(&step.Residual, round), plan.ResidualGain(it.signature.Op, it.size)
	}

	if step.Action == plan.Pack {
		job.Pack()
	} else {
		job.Unpack()
	}
	job.Reset()
}
