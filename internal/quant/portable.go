package quant

import (
	"math"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// These are the kernels in plain Go, which work on one block. They define the bits that all other kernels must make.

func (j *Job) packBlock(block int) {
	var sum [Block]float32
	var codes [Block]int8
	j.sumBlock(&sum, block)
	s := j.Bits.encode(&codes, &sum)
	j.storeBlock(j.Out, block, &codes, s)
	if j.Residual == nil {
		return
	}

	var rounded, residual [Block]float32
	j.Bits.decode(&rounded, &codes, s)
	if j.Packed {
		j.loadElements(&residual, j.Residual, block)
	}
	for i := range residual {
		residual[i] += float32((sum[i] - rounded[i]) * j.Gain)
		if !(abs(residual[i]) <= largestFinite[j.Type]) {
			residual[i] = 0
		}
	}
	j.storeElements(j.Residual, block, &residual)
}

var largestFinite = [elem.Limit]float32{elem.Float32: math.MaxFloat32, elem.BFloat16: 0x1.fep127, elem.Float16: 65504}

func (j *Job) unpackBlock(block int) {
	var sum [Block]float32
	j.sumBlock(&sum, block)
	j.storeElements(j.Out, block, &sum)
	if j.SecondOut != nil {
		j.storeElements(j.SecondOut, block, &sum)
	}
}

// sumBlock adds one block of each input to sum, which starts as zeros.
func (j *Job) sumBlock(sum *[Block]float32, block int) {
	var values [Block]float32
	for n, input := range j.Inputs {
		weight := float32(1)
		if j.Packed {
			var codes [Block]int8
			s := j.loadBlock(&codes, input, block)
			j.Bits.decode(&values, &codes, s)
		} else {
			j.loadElements(&values, input, block)
			weight = j.Weights[n]
		}
		for i, x := range values {
			sum[i] += float32(weight * x) // the conversion forbids a fused multiply-add
		}
	}
}

// codesAt returns the bytes of a block's codes in a run.
func (j *Job) codesAt(run unsafe.Pointer, block int) []int8 {
	return unsafe.Slice((*int8)(unsafe.Add(run, block*j.Bits.codeBytes())), j.Bits.codeBytes())
}

// scaleAt returns the place of a block's scale in a run.
func (j *Job) scaleAt(run unsafe.Pointer, block int) *scale {
	return (*scale)(unsafe.Add(run, blocksOf(j.Count)*j.Bits.codeBytes()+block*scaleBytes))
}

func (j *Job) loadBlock(codes *[Block]int8, run unsafe.Pointer, block int) scale {
	if j.Bits == 8 {
		copy(codes[:], j.codesAt(run, block))
	} else {
		for i, pair := range j.codesAt(run, block) {
			codes[i], codes[i+Block/2] = pair<<4>>4, pair>>4
		}
	}
	return *j.scaleAt(run, block)
}

func (j *Job) storeBlock(run unsafe.Pointer, block int, codes *[Block]int8, s scale) {
	stored := j.codesAt(run, block)
	if j.Bits == 8 {
		copy(stored, codes[:])
	} else {
		for i := range stored {
			stored[i] = codes[i]&0xf | codes[i+Block/2]<<4
		}
	}
	*j.scaleAt(run, block) = s
}

// elementsOf returns the elements of one block, of which the last block may have fewer than Block.
func elementsOf[T float32 | uint16](j *Job, start unsafe.Pointer, block int) []T {
	return unsafe.Slice((*T)(unsafe.Add(start, block*Block*j.Type.Size())), min(Block, j.Count-block*Block))
}

// loadElements widens the elements of a block. It leaves alone the values that are only padding.
func (j *Job) loadElements(values *[Block]float32, start unsafe.Pointer, block int) {
	if j.Type == elem.Float32 {
		copy(values[:], elementsOf[float32](j, start, block))
		return
	}
	format := j.Type.Format()
	for i, bits := range elementsOf[uint16](j, start, block) {
		values[i] = format.Widen(bits)
	}
}

func (j *Job) storeElements(start unsafe.Pointer, block int, values *[Block]float32) {
	if j.Type != elem.Float32 {
		format, elements := j.Type.Format(), elementsOf[uint16](j, start, block)
		for i := range elements {
			elements[i] = format.Round(values[i])
		}
		return
	}
	elements := elementsOf[float32](j, start, block)
	for i := range elements {
		if x := values[i]; x == x {
			elements[i] = x
		} else {
			elements[i] = math.Float32frombits(elem.NaN32)
		}
	}
}
