// Package quant has what the generators of package quant's kernels share. That package's sets.go says what each kernel does.
package quant

// Block is the number of values that share a scale.
const Block = 32

// LeastScale is the bfloat16 of the least normal number.
const LeastScale = 0x0080

// These are the kernels' signatures.
const (
	Add      = "(sum *float32, elements *byte, blocks int, weight float32, keep uint32)"
	Store    = "(sum *float32, elements *byte, blocks int, nonTemporal bool)"
	Residual = "(lost *float32, elements *byte, blocks int, gain float32, keep uint32, largest float32)"
	Decode   = "(sum *float32, codes *byte, scales *uint16, blocks int, sign float32, keep uint32) (seen uint16)"
	Encode   = "(sum *float32, codes *byte, inverses *float32, blocks int)"
	Scale    = "(sum *float32, scales *uint16, inverses *float32, blocks int, limit float32, largest uint32) (fit bool)"
)
