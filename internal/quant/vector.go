package quant

import "unsafe"

// The vector kernels work on a batch of blocks, in a few short passes over its sum. So each kernel knows either one element
// type or one width of code, and nothing is written to an output until it is clear that they can do the whole batch.

// batchBlocks is a multiple of scaleGroup. With 16 a job takes about a third longer, and 64 gains little.
const batchBlocks = 32

// cacheLine is the alignment that non-temporal stores need.
const cacheLine = 64

// A batch is the vector kernels' working space, which stays in the first-level cache.
type batch struct {
	sum      [batchBlocks * Block]float32
	inverses [batchBlocks]float32
	scales   [batchBlocks]uint16
}

// packBatch is packBlock for a batch. If it reports false, it has written no output.
func (j *Job) packBatch(first, blocks int) bool {
	if !j.sumBatch(first, blocks) {
		return false
	}
	b, sum := j.batch, &j.batch.sum[0]
	clear(b.sum[blocks*Block : (blocks+scaleGroup-1)/scaleGroup*scaleGroup*Block])
	if !kernels.scale(sum, &b.scales[0], &b.inverses[0], blocks, float32(j.Bits.largestCode()), uint32(j.Bits.largestScale())) {
		return false
	}
	codes, scales := j.batchIn(j.Out, first)
	kernels.codes[j.Bits].encode(sum, codes, &b.inverses[0], blocks)
	copy(unsafe.Slice(scales, blocks), b.scales[:])
	if j.Residual == nil {
		return true
	}

	kernels.codes[j.Bits].decode(sum, codes, scales, blocks, -1, addTo) // leaves what the rounding lost
	keep := replace
	if j.Packed {
		keep = addTo
	}
	kernels.elements[j.Type].residual(sum, j.elementsAt(j.Residual, first), blocks, j.Gain, keep, largestFinite[j.Type])
	return true
}

// unpackBatch is unpackBlock for a batch. If it reports false, it has written no output.
func (j *Job) unpackBatch(first, blocks int) bool {
	if !j.sumBatch(first, blocks) {
		return false
	}
	store, sum := kernels.elements[j.Type].store, &j.batch.sum[0]
	store(sum, j.elementsAt(j.Out, first), blocks, j.streams())
	if j.SecondOut != nil {
		store(sum, j.elementsAt(j.SecondOut, first), blocks, false)
	}
	return true
}

// sumBatch sums the inputs into the job's batch. It reports false if a packed one has a block that is not finite.
func (j *Job) sumBatch(first, blocks int) bool {
	if j.batch == nil {
		j.batch = new(batch)
	}
	sum, keep := &j.batch.sum[0], replace
	for n, input := range j.Inputs {
		if j.Packed {
			codes, scales := j.batchIn(input, first)
			if seen := kernels.codes[j.Bits].decode(sum, codes, scales, blocks, 1, keep); scale(seen)&notFinite != 0 {
				return false
			}
		} else {
			kernels.elements[j.Type].add(sum, j.elementsAt(input, first), blocks, j.Weights[n], keep)
		}
		keep = addTo
	}
	return true
}

// streams reports whether Unpack writes Out with non-temporal stores.
func (j *Job) streams() bool {
	return j.NonTemporal && uintptr(j.Out)%cacheLine == 0 && kernels != nil && kernels.fence != nil
}

// batchIn returns where a run has the codes and the scales of the blocks from first on.
func (j *Job) batchIn(run unsafe.Pointer, first int) (codes *byte, scales *uint16) {
	return (*byte)(unsafe.Add(run, first*j.Bits.codeBytes())), (*uint16)(j.scaleAt(run, first))
}

func (j *Job) elementsAt(start unsafe.Pointer, block int) *byte {
	return (*byte)(unsafe.Add(start, block*Block*j.Type.Size()))
}
