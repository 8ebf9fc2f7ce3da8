package elem

import (
	"math"
	"testing"
)

var formats = map[string]*Format{"float16": F16, "bfloat16": BF16, "e4m3": E4M3, "e5m2": E5M2}

func TestWidenFollowsTheDefinition(t *testing.T) {
	for name, f := range formats {
		for bits := range f.largest + 1 {
			exponent, fraction := int(bits>>f.mantissa), float64(bits&(1<<f.mantissa-1))
			if exponent > 0 {
				fraction += float64(int(1) << f.mantissa)
			}
			want := float32(math.Ldexp(fraction, max(exponent, 1)-int(f.bias)-int(f.mantissa)))
			if got, negative := f.Widen(uint16(bits)), f.Widen(uint16(bits|f.sign)); got != want || negative != -want {
				t.Fatalf("%s %#x = %g and %g, want ±%g", name, bits, got, negative, want)
			}
		}
	}
}

func TestRoundPicksNearestWithTiesToEven(t *testing.T) {
	for name, f := range formats {
		for bits := range uint16(f.largest) {
			low, high := f.Widen(bits), f.Widen(bits+1)
			middle := low + (high-low)/2
			for x, want := range map[float32]uint16{
				low:                            bits,
				math.Nextafter32(middle, low):  bits,
				middle:                         bits + bits&1,
				math.Nextafter32(middle, high): bits + 1,
			} {
				if got, negative := f.Round(x), f.Round(-x); got != want || negative != want|uint16(f.sign) {
					t.Fatalf("%s: ±%g rounds to %#x and %#x, want %#x", name, x, got, negative, want)
				}
			}
		}
	}
}

func TestRoundAtTheEdges(t *testing.T) {
	inf, nan := float32(math.Inf(1)), math.Float32frombits(0xffc12345)
	for _, c := range []struct {
		f    *Format
		x    float32
		want uint16
	}{
		{F16, 65519, 0x7bff}, {F16, 65520, 0x7c00}, {F16, -inf, 0xfc00}, {F16, nan, 0x7e00},
		{BF16, math.MaxFloat32, 0x7f80}, {BF16, nan, 0x7fc0},
		{E4M3, 448, 0x7e}, {E4M3, 1e9, 0x7e}, {E4M3, -inf, 0xfe}, {E4M3, nan, 0x7f},
		{E5M2, 57344, 0x7b}, {E5M2, 1e9, 0x7b}, {E5M2, inf, 0x7b}, {E5M2, nan, 0x7e},
	} {
		if got := c.f.Round(c.x); got != c.want {
			t.Errorf("%+v: %g rounds to %#x, want %#x", *c.f, c.x, got, c.want)
		}
	}
}
