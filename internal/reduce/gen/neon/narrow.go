package neon

// A Narrow float is one of 16 bits. A vector of them widens to two vectors of float32.
type Narrow struct {
	// Prepare loads the constants that the other functions need, which it keeps in V29 to V31.
	Prepare func()
	// Widen sets low and high from packed, which must differ from low.
	Widen func(low, high, packed V)
	// Round is the reverse of Widen, with ties to even. Any NaN must be the canonical one. It overwrites low, high and V28.
	Round func(packed, low, high V)
}

// Float16 is converted by the processor.
var Float16 = &Narrow{
	Prepare: func() {},
	Widen: func(low, high, packed V) {
		FCVTL(low, packed)
		FCVTL2(high, packed)
	},
	Round: func(packed, low, high V) {
		FCVTN(packed, low)
		FCVTN2(packed, high)
	},
}

const tie, zero, one, underHalf V = 28, 29, 30, 31

// BFloat16 is the high half of a float32, and is rounded with integers.
var BFloat16 = &Narrow{
	Prepare: func() {
		EOR(B, zero, zero, zero)
		Fill(S, one, 1)
		Fill(S, underHalf, 0x7fff)
	},
	Widen: func(low, high, packed V) {
		ZIP1(H, low, zero, packed)
		ZIP2(H, high, zero, packed)
	},
	Round: func(packed, low, high V) {
		for _, v := range []V{low, high} {
			USHR(S, tie, v, 16)
			AND(B, tie, tie, one)
			ADD(S, v, v, underHalf)
			ADD(S, v, v, tie)
		}
		UZP2(H, packed, low, high)
	},
}
