package quant

import (
	"math"

	"github.com/tutti-ccl/tutti/internal/elem"
)

// Block is the number of values that share a scale.
const Block = 32

// Bits is the width of a code, which is 8 or 4.
type Bits uint8

// Valid reports whether the format has codes of this width.
func (b Bits) Valid() bool { return b == 8 || b == 4 }

// Size returns the number of bytes in a run of count values.
func (b Bits) Size(count int) int { return blocksOf(count) * (b.codeBytes() + scaleBytes) }

// Accepts reports whether elements of a type can be quantised.
func Accepts(t elem.Type) bool { return t == elem.Float32 || t == elem.BFloat16 || t == elem.Float16 }

func blocksOf(count int) int { return (count + Block - 1) / Block }

// codeBytes returns the size of one block's codes.
func (b Bits) codeBytes() int { return Block * int(b) / 8 }

// largestCode returns L.
func (b Bits) largestCode() int8 { return 1<<(b-1) - 1 }

// scale is the bits of a block's bfloat16.
type scale uint16

const (
	scaleBytes = 2

	notFinite  scale = 0x8000 // marks a block that has an infinity or a NaN
	leastScale scale = 0x0080 // the least normal number
)

// largestScale returns the largest scale of which largestCode times is finite.
func (b Bits) largestScale() scale {
	return scale(math.Float32bits(math.MaxFloat32/float32(b.largestCode())) >> 16)
}

func (s scale) step() float32 { return math.Float32frombits(uint32(s&^notFinite) << 16) }

func isFinite(x float32) bool { return x-x == 0 }

func abs(x float32) float32 { return math.Float32frombits(math.Float32bits(x) &^ (1 << 31)) }

// encode quantises one block.
func (b Bits) encode(codes *[Block]int8, values *[Block]float32) scale {
	var largest float32
	var mark scale
	limit := b.largestCode()
	for _, x := range values {
		if isFinite(x) {
			largest = max(largest, abs(x))
		} else {
			mark, limit = notFinite, b.largestCode()-1
		}
	}
	roundedUp := scale((math.Float32bits(largest/float32(limit)) + 0xffff) >> 16)
	s := min(max(roundedUp, leastScale), b.largestScale())

	inverse := 1 / s.step()
	for i, x := range values {
		switch {
		case isFinite(x):
			code := math.RoundToEven(float64(float32(x * inverse)))
			codes[i] = int8(min(max(code, -float64(limit)), float64(limit)))
		case x > 0:
			codes[i] = b.largestCode()
		case x < 0:
			codes[i] = -b.largestCode()
		default:
			codes[i] = -b.largestCode() - 1
		}
	}
	return s | mark
}

// decode gives the values for which one block stands.
func (b Bits) decode(values *[Block]float32, codes *[Block]int8, s scale) {
	for i, code := range codes {
		switch {
		case s&notFinite == 0 || -b.largestCode() < code && code < b.largestCode():
			values[i] = float32(code) * s.step()
		case code < -b.largestCode():
			values[i] = math.Float32frombits(elem.NaN32)
		default:
			values[i] = float32(math.Inf(int(code)))
		}
	}
}
