package neon

// A Narrow float is one of 16 bits. A vector of them widens to two vectors of float32. A nil Narrow stands for any type that
// needs no conversion.
type Narrow struct {
	prepare func()
	// widen sets low and high from packed, which must differ from low.
	widen func(low, high, packed V)
	// round is the reverse of widen, with ties to even. Any NaN must be the canonical one. It overwrites low, high and V28.
	round func(packed, low, high V)
}

// Prepare loads the constants that Load and Pack need, which it keeps in V29 to V31.
func (n *Narrow) Prepare() {
	if n != nil {
		n.prepare()
	}
}

// Load fills wide from an address, which it advances. Narrow floats pass through packed, which has half as many registers.
func (n *Narrow) Load(wide, packed []V, address string) {
	if n == nil {
		Load(wide, address)
		return
	}
	Load(packed, address)
	for i, v := range packed {
		n.widen(wide[2*i], wide[2*i+1], v)
	}
}

// Pack is the reverse of Load, short of the store. It returns the registers to store.
func (n *Narrow) Pack(packed, wide []V) []V {
	if n == nil {
		return wide
	}
	for i, v := range packed {
		n.round(v, wide[2*i], wide[2*i+1])
	}
	return packed
}

// Float16 is converted by the processor.
var Float16 = &Narrow{
	prepare: func() {},
	widen: func(low, high, packed V) {
		FCVTL(low, packed)
		FCVTL2(high, packed)
	},
	round: func(packed, low, high V) {
		FCVTN(packed, low)
		FCVTN2(packed, high)
	},
}

const tie, zero, one, underHalf V = 28, 29, 30, 31

// BFloat16 is the high half of a float32, and is rounded with integers.
var BFloat16 = &Narrow{
	prepare: func() {
		EOR(B, zero, zero, zero)
		Fill(S, one, 1)
		Fill(S, underHalf, 0x7fff)
	},
	widen: func(low, high, packed V) {
		ZIP1(H, low, zero, packed)
		ZIP2(H, high, zero, packed)
	},
	round: func(packed, low, high V) {
		for _, v := range []V{low, high} {
			USHR(S, tie, v, 16)
			AND(B, tie, tie, one)
			ADD(S, v, v, underHalf)
			ADD(S, v, v, tie)
		}
		UZP2(H, packed, low, high)
	},
}
