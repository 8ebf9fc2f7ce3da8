package quant

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// Job sums some inputs in float32, from first to last, and writes the sum either as a run of blocks or as elements.
// An output may be an input of the same form, but must not overlap one in another way. No alignment is needed.
type Job struct {
	Bits  Bits
	Type  elem.Type // of whatever is not packed
	Count int       // values in each input and output

	// Inputs are runs of blocks if Packed is set. Otherwise they are elements, and each is first multiplied by its weight.
	Inputs  []unsafe.Pointer
	Packed  bool
	Weights []float32

	Out unsafe.Pointer

	// SecondOut is a second output for Unpack, or nil. NonTemporal asks that Unpack write Out past the cache.
	SecondOut   unsafe.Pointer
	NonTemporal bool

	// Residual, unless it is nil, is elements that get what Pack's rounding lost, times Gain. If the inputs are packed, that
	// is added to what they hold. A residual that would not be finite becomes 0.
	Residual unsafe.Pointer
	Gain     float32

	batch *batch // made at the first use, and kept
}

// Pack writes the sum to Out as a run of blocks.
func (j *Job) Pack() { j.run(j.packBatch, j.packBlock) }

// Unpack writes the sum to Out as elements. Every NaN becomes the canonical one.
func (j *Job) Unpack() {
	j.run(j.unpackBatch, j.unpackBlock)
	if j.streams() {
		kernels.fence()
	}
}

// run offers the whole blocks to the vector kernels, a batch at a time. The portable ones take each batch that those
// decline, and the last block if it is not whole.
func (j *Job) run(vector func(first, blocks int) bool, portable func(block int)) {
	whole := 0
	if kernels != nil && len(j.Inputs) > 0 {
		whole = j.Count / Block
	}
	for first := 0; first < whole; first += batchBlocks {
		blocks := min(batchBlocks, whole-first)
		if !vector(first, blocks) {
			for block := range blocks {
				portable(first + block)
			}
		}
	}
	for block := whole; block < blocksOf(j.Count); block++ {
		portable(block)
	}
}

// Reset drops the job's pointers, so that a job kept for reuse keeps no buffer alive.
func (j *Job) Reset() {
	clear(j.Inputs)
	j.Inputs, j.Weights = j.Inputs[:0], j.Weights[:0]
	j.Out, j.SecondOut, j.Residual = nil, nil, nil
}
