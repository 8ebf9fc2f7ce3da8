package elem

import "math"

// Format describes a binary float narrower than float32.
type Format struct {
	sign     uint32 // the sign bit
	mantissa uint32 // number of stored mantissa bits
	bias     uint32
	largest  uint32 // magnitude of the largest finite value
	infinity uint32 // magnitude of infinity, or 0 if there is none
	overflow uint32 // magnitude that a value beyond largest becomes
	nan      uint32 // the canonical NaN
}

// The narrow formats. The 8-bit ones are those of the Open Compute Project,
// converted in its saturating mode.
var (
	F16  = &Format{sign: 0x8000, mantissa: 10, bias: 15, largest: 0x7bff, infinity: 0x7c00, overflow: 0x7c00, nan: 0x7e00}
	BF16 = &Format{sign: 0x8000, mantissa: 7, bias: 127, largest: 0x7f7f, infinity: 0x7f80, overflow: 0x7f80, nan: 0x7fc0}
	E4M3 = &Format{sign: 0x80, mantissa: 3, bias: 7, largest: 0x7e, overflow: 0x7e, nan: 0x7f}
	E5M2 = &Format{sign: 0x80, mantissa: 2, bias: 15, largest: 0x7b, infinity: 0x7c, overflow: 0x7b, nan: 0x7e}
)

// The canonical NaNs of the wide floats.
const (
	NaN32 = 0x7fc00000
	NaN64 = 0x7ff8000000000000
)

const (
	sign32     = 1 << 31
	infinity32 = 0x7f800000
	mantissa32 = 23
	bias32     = 127
)

// Format returns the layout of a narrow float type.
func (t Type) Format() *Format {
	return [Limit]*Format{Float16: F16, BFloat16: BF16, Float8E4M3: E4M3, Float8E5M2: E5M2}[t]
}

// Widen returns the value of bits, which float32 holds exactly.
func (f *Format) Widen(bits uint16) float32 {
	magnitude := uint32(bits) &^ f.sign
	var wide uint32
	switch {
	case magnitude <= f.largest:
		// Read as float32 the bits are right but for the bias, subnormals included.
		unbiased := math.Float32frombits(magnitude << (mantissa32 - f.mantissa))
		wide = math.Float32bits(unbiased * math.Float32frombits((2*bias32-f.bias)<<mantissa32))
	case magnitude == f.infinity:
		wide = infinity32
	default:
		wide = NaN32
	}
	if uint32(bits)&f.sign != 0 {
		wide |= sign32
	}
	return math.Float32frombits(wide)
}

// Round returns the bits nearest to x, with ties to even.
func (f *Format) Round(x float32) uint16 {
	wide := math.Float32bits(x) &^ sign32
	if wide > infinity32 {
		return uint16(f.nan)
	}
	dropped := mantissa32 - f.mantissa
	var magnitude uint32
	if smallestNormal := (bias32 - f.bias + 1) << mantissa32; wide < smallestNormal {
		// Adding a number whose last place is one subnormal step lets the hardware round.
		anchor := smallestNormal + dropped<<mantissa32
		magnitude = math.Float32bits(math.Float32frombits(wide)+math.Float32frombits(anchor)) - anchor
	} else {
		wide -= (bias32 - f.bias) << mantissa32
		magnitude = (wide + 1<<(dropped-1) - 1 + wide>>dropped&1) >> dropped
	}
	if magnitude > f.largest {
		magnitude = f.overflow
	}
	if math.Float32bits(x)&sign32 != 0 {
		magnitude |= f.sign
	}
	return uint16(magnitude)
}
