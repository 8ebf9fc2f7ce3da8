package tutti_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/big"
	"math/rand/v2"
	"unsafe"

	"github.com/tutti-ccl/tutti"
)

// elementType is the plain reference for one type, whose elements it handles as bytes.
type elementType struct {
	name   string
	size   int
	signed bool
	view   func([]byte) tutti.Buffer

	// For floats only.
	epsilon, tiniest float64
	encode           func([]byte, float64)
	decode           func([]byte) float64
}

func integerType[E tutti.Element]() elementType {
	var zero E
	size := int(unsafe.Sizeof(zero))
	return elementType{name: fmt.Sprintf("%T", zero), size: size, signed: zero-1 < 0, view: func(b []byte) tutti.Buffer {
		return tutti.BufferAt[E](unsafe.Pointer(unsafe.SliceData(b)), len(b)/size)
	}}
}

func floatType[E tutti.Element, W float32 | float64](epsilon float64, round func(W) E, widen func(E) W) elementType {
	t := integerType[E]()
	t.encode = func(b []byte, x float64) {
		e := round(W(x))
		copy(b, unsafe.Slice((*byte)(unsafe.Pointer(&e)), t.size))
	}
	t.decode = func(b []byte) float64 {
		var e E
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&e)), t.size), b)
		return float64(widen(e))
	}
	t.epsilon, t.tiniest = epsilon, t.decode([]byte{1})
	return t
}

func same[T any](x T) T { return x }

var elementTypes = []elementType{
	integerType[int](), integerType[int8](), integerType[int16](), integerType[int32](), integerType[int64](),
	integerType[uint8](), integerType[uint16](), integerType[uint32](), integerType[uint64](),
	floatType(0x1p-23, same[float32], same), floatType(0x1p-52, same[float64], same),
	floatType(0x1p-10, tutti.ToFloat16, tutti.Float16.Float32), floatType(0x1p-7, tutti.ToBFloat16, tutti.BFloat16.Float32),
	floatType(0x1p-3, tutti.ToFloat8E4M3, tutti.Float8E4M3.Float32), floatType(0x1p-2, tutti.ToFloat8E5M2, tutti.Float8E5M2.Float32),
}

// scaled stands for a ScaledSum in which each rank has its own factor.
var scaled = tutti.ScaledSum(1)

func factorOf(rank int) float64 { return float64(rank%4 - 1) }

func (t elementType) reductions() []tutti.Reduction {
	list := []tutti.Reduction{tutti.Sum, tutti.Prod, tutti.Min, tutti.Max, tutti.Avg, scaled}
	if t.decode == nil {
		list = append(list, tutti.And, tutti.Or, tutti.Xor)
	}
	return list
}

// fill draws integers from their whole range, and floats from where no product overflows, with a few NaNs.
func (t elementType) fill(b []byte, random *rand.Rand) {
	for ; len(b) > 0; b = b[t.size:] {
		switch bits := random.Uint64(); {
		case t.decode == nil:
			copy(b[:t.size], binary.LittleEndian.AppendUint64(nil, bits))
		case bits%101 == 0:
			t.encode(b, math.NaN())
			b[t.size-1] |= 0x80 // so that it is not the canonical one
		default:
			t.encode(b, (0.5+float64(bits>>11)*0x1p-53*1.5)*float64(1-2*int(bits&1)))
		}
	}
}

// isReduction reports whether got is the reduction of one element from each rank.
func (t elementType) isReduction(got []byte, r tutti.Reduction, inputs [][]byte) bool {
	if t.decode == nil {
		want := t.reduceIntegers(r, inputs)
		want.Mod(want, new(big.Int).Lsh(big.NewInt(1), 64))
		return bytes.Equal(got, binary.LittleEndian.AppendUint64(nil, want.Uint64())[:t.size])
	}
	want, magnitude := t.reduceFloats(r, inputs)
	if math.IsNaN(want) {
		canonical := make([]byte, t.size)
		t.encode(canonical, math.NaN())
		return bytes.Equal(got, canonical) || t.size == 8 && binary.LittleEndian.Uint64(got) == 0x7ff8<<48
	}
	roundings := float64(2 * len(inputs))
	switch {
	case r == tutti.Min || r == tutti.Max:
		roundings = 0
	case t.size < 4:
		roundings = 2.1 // within a host, and between hosts
		if r == tutti.Prod {
			roundings = 3.5 // the errors of two hosts multiply
		}
	}
	return math.Abs(t.decode(got)-want) <= roundings*(t.epsilon/2*magnitude+t.tiniest)
}

func (t elementType) reduceIntegers(r tutti.Reduction, inputs [][]byte) *big.Int {
	var result *big.Int
	for rank, input := range inputs {
		bits := binary.LittleEndian.Uint64(append(bytes.Clone(input), make([]byte, 8)...))
		x := new(big.Int).SetUint64(bits)
		if shift := 64 - 8*t.size; t.signed {
			x.SetInt64(int64(bits) << shift >> shift)
		}
		if r == scaled {
			x.Mul(x, big.NewInt(int64(factorOf(rank))))
		}
		switch {
		case rank == 0, r == tutti.Min && x.Cmp(result) < 0, r == tutti.Max && x.Cmp(result) > 0:
			result = x
		case r == tutti.Prod:
			result.Mul(result, x)
		case r == tutti.And:
			result.And(result, x)
		case r == tutti.Or:
			result.Or(result, x)
		case r == tutti.Xor:
			result.Xor(result, x)
		case r != tutti.Min && r != tutti.Max:
			result.Add(result, x)
		}
	}
	if r == tutti.Avg {
		result.Quo(result, big.NewInt(int64(len(inputs))))
	}
	return result
}

// reduceFloats also returns the magnitude to which rounding errors are relative.
func (t elementType) reduceFloats(r tutti.Reduction, inputs [][]byte) (result, magnitude float64) {
	for rank, input := range inputs {
		x := t.decode(input)
		switch r {
		case scaled:
			x *= factorOf(rank)
		case tutti.Avg:
			x /= float64(len(inputs))
		}
		magnitude += math.Abs(x)
		switch {
		case rank == 0:
			result = x
		case r == tutti.Prod:
			result *= x
			magnitude = math.Abs(result)
		case r == tutti.Min:
			result = min(result, x)
		case r == tutti.Max:
			result = max(result, x)
		default:
			result += x
		}
	}
	return result, magnitude
}
