package reduce

import (
	"math"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// Scale multiplies count floats by a factor in float64, and stores the products in the float type to. A narrow float is
// rounded by way of float32.
func Scale(dst unsafe.Pointer, to elem.Type, src unsafe.Pointer, from elem.Type, count int, factor float64) {
	for i := range count {
		storeFloat(unsafe.Add(dst, i*to.Size()), to, loadFloat(unsafe.Add(src, i*from.Size()), from)*factor)
	}
}

// Value reads one element of any type, for use as a factor. It reads an unsigned integer as the signed one with the same
// bits, which gives the same products, since integers wrap.
func Value(at unsafe.Pointer, t elem.Type) float64 {
	switch size := t.Size(); {
	case t.IsFloat():
		return loadFloat(at, t)
	case size == 8:
		return float64(*(*int64)(at))
	case size == 4:
		return float64(*(*int32)(at))
	case size == 2:
		return float64(*(*int16)(at))
	}
	return float64(*(*int8)(at))
}

func loadFloat(at unsafe.Pointer, t elem.Type) float64 {
	switch t.Size() {
	case 8:
		return *(*float64)(at)
	case 4:
		return float64(*(*float32)(at))
	case 2:
		return float64(t.Format().Widen(*(*uint16)(at)))
	}
	return float64(t.Format().Widen(uint16(*(*uint8)(at))))
}

func storeFloat(at unsafe.Pointer, t elem.Type, x float64) {
	switch size := t.Size(); {
	case size == 8 && math.IsNaN(x):
		*(*uint64)(at) = elem.NaN64
	case size == 8:
		*(*float64)(at) = x
	case size == 4 && math.IsNaN(x):
		*(*uint32)(at) = elem.NaN32
	case size == 4:
		*(*float32)(at) = float32(x)
	case size == 2:
		*(*uint16)(at) = t.Format().Round(float32(x))
	default:
		*(*uint8)(at) = uint8(t.Format().Round(float32(x)))
	}
}
