package reduce

import (
	"math"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// smallSum is the size in bytes up to which setting up a kernel costs more than a plain loop does.
const smallSum = 32

// sumSmall does a small sum, such as that of a loss or a counter. It reports false if the type is not a usual one for
// that.
func (j *Job) sumSmall() bool {
	switch j.Type {
	case elem.Float32:
		sumEach(j, math.Float32frombits(elem.NaN32))
	case elem.Float64:
		sumEach(j, math.Float64frombits(elem.NaN64))
	case elem.Int32, elem.Uint32:
		sumEach[uint32](j, 0)
	case elem.Int64, elem.Uint64:
		sumEach[uint64](j, 0)
	default:
		return false
	}
	return true
}

func sumEach[T uint32 | uint64 | float](j *Job, nan T) {
	for at := 0; at < j.Size; at += int(unsafe.Sizeof(nan)) {
		sum := *(*T)(unsafe.Add(j.Inputs[0], at))
		for _, input := range j.Inputs[1:] {
			sum += *(*T)(unsafe.Add(input, at))
		}
		if sum != sum {
			sum = nan
		}
		*(*T)(unsafe.Add(j.Out, at)) = sum
	}
}
