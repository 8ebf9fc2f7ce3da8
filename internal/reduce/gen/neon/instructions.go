package neon

import (
	"fmt"
	"strings"
)

// V is a vector register.
type V uint32

// Registers returns count registers in a row.
func Registers(first V, count int) []V {
	row := make([]V, count)
	for i := range row {
		row[i] = first + V(i)
	}
	return row
}

// Lanes is a way to divide a vector. Its value is the size field of an instruction.
type Lanes uint32

// The lanes have 8, 16, 32 or 64 bits.
const (
	B Lanes = iota
	H
	S
	D
)

// As spells the register in Go's syntax.
func (v V) As(l Lanes) string { return fmt.Sprintf("V%d.%c%d", v, "BHSD"[l], 16>>l) }

// A Binary instruction sets d from n and m. Here and below the destination comes first, as in Arm's manual.
type Binary func(l Lanes, d, n, m V)

// These are the instructions that Go's assembler knows.
var (
	ADD  = binary("VADD")
	UMAX = binary("VUMAX")
	UMIN = binary("VUMIN")
	UZP1 = binary("VUZP1") // the even lanes of n, and then those of m
	UZP2 = binary("VUZP2") // the odd lanes of n, and then those of m
	ZIP1 = binary("VZIP1") // the low halves of n and m, interleaved
	ZIP2 = binary("VZIP2") // the high halves of n and m, interleaved

	AND = bitwise("VAND")
	ORR = bitwise("VORR")
	EOR = bitwise("VEOR")
	BIT = bitwise("VBIT") // d takes the bits of n where m is set
	BIF = bitwise("VBIF") // d takes the bits of n where m is clear

	SHL  = shift("VSHL")
	USHR = shift("VUSHR")
	SLI  = shift("VSLI") // shifts n left into d, which keeps its low bits
)

func binary(name string) Binary {
	return func(l Lanes, d, n, m V) { Emit("%s %s, %s, %s", name, m.As(l), n.As(l), d.As(l)) }
}

// bitwise ignores the lanes, which it takes only so that it can stand for any other Binary.
func bitwise(name string) Binary {
	return func(_ Lanes, d, n, m V) { binary(name)(B, d, n, m) }
}

func shift(name string) func(l Lanes, d, n V, bits int) {
	return func(l Lanes, d, n V, bits int) { Emit("%s $%d, %s, %s", name, bits, n.As(l), d.As(l)) }
}

// Load fills up to four registers in a row from the address in a general register, and advances the address.
func Load(row []V, address string) { Emit("VLD1.P %d(%s), %s", 16*len(row), address, list(row)) }

// Store is the reverse of Load.
func Store(row []V, address string) { Emit("VST1.P %s, %d(%s)", list(row), 16*len(row), address) }

func list(row []V) string {
	names := make([]string, len(row))
	for i, v := range row {
		names[i] = v.As(B)
	}
	return "[" + strings.Join(names, ", ") + "]"
}

// Broadcast puts a function's argument of 32 bits, such as "weight+24", in every lane. It overwrites R15.
func Broadcast(d V, argument string) {
	Emit("MOVWU %s(FP), R15", argument)
	Emit("VDUP R15, %s", d.As(S))
}

// Fill puts a constant in every lane. It overwrites R15.
func Fill(l Lanes, d V, value uint64) {
	Emit("MOVD $%#x, R15", value)
	Emit("VDUP R15, %s", d.As(l))
}

// ReplaceNaNs puts the lanes of nan in place of every NaN. It overwrites mask.
func ReplaceNaNs(l Lanes, vectors []V, nan, mask V) {
	for _, v := range vectors {
		FCMEQ(l, mask, v, v)
		BIF(l, v, nan, mask)
	}
}
