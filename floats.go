package tutti

import "github.com/tutti-ccl/tutti/internal/elem"

// Float16 holds the bits of an IEEE 754 half-precision number.
type Float16 uint16

// ToFloat16 rounds x to the nearest Float16.
func ToFloat16(x float32) Float16 { return Float16(elem.F16.Round(x)) }

// Float32 returns the value of x, exactly.
func (x Float16) Float32() float32 { return elem.F16.Widen(uint16(x)) }

// BFloat16 holds the bits of a number with float32's range and 8 bits of precision.
type BFloat16 uint16

// ToBFloat16 rounds x to the nearest BFloat16.
func ToBFloat16(x float32) BFloat16 { return BFloat16(elem.BF16.Round(x)) }

// Float32 returns the value of x, exactly.
func (x BFloat16) Float32() float32 { return elem.BF16.Widen(uint16(x)) }

// Float8E4M3 holds the bits of an 8-bit float that reaches ±448 and has no infinity.
type Float8E4M3 uint8

// ToFloat8E4M3 rounds x to the nearest Float8E4M3. It saturates.
func ToFloat8E4M3(x float32) Float8E4M3 { return Float8E4M3(elem.E4M3.Round(x)) }

// Float32 returns the value of x, exactly.
func (x Float8E4M3) Float32() float32 { return elem.E4M3.Widen(uint16(x)) }

// Float8E5M2 holds the bits of an 8-bit float that reaches ±57344.
type Float8E5M2 uint8

// ToFloat8E5M2 rounds x to the nearest Float8E5M2. It saturates, infinities too.
func ToFloat8E5M2(x float32) Float8E5M2 { return Float8E5M2(elem.E5M2.Round(x)) }

// Float32 returns the value of x, exactly.
func (x Float8E5M2) Float32() float32 { return elem.E5M2.Widen(uint16(x)) }
