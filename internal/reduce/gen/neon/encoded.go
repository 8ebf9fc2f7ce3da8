package neon

import (
	endian "encoding/binary"
	"fmt"
	"log"

	"golang.org/x/arch/arm64/arm64asm"
)

// These are the instructions that Go's assembler lacks. Each number is the encoding with all operand fields zero.
var (
	MUL  = encodedBinary("mul", 0x4e209c00, integerSize)
	SMAX = encodedBinary("smax", 0x4e206400, integerSize)
	SMIN = encodedBinary("smin", 0x4e206c00, integerSize)
	CMGT = encodedBinary("cmgt", 0x4e203400, integerSize) // n > m, signed
	CMHI = encodedBinary("cmhi", 0x6e203400, integerSize) // n > m, unsigned

	UMAXP = encodedBinary("umaxp", 0x6e20a400, integerSize) // the greater of each pair of lanes, of n and then of m

	FADD  = encodedBinary("fadd", 0x4e20d400, floatSize)
	FSUB  = encodedBinary("fsub", 0x4ea0d400, floatSize)
	FMUL  = encodedBinary("fmul", 0x6e20dc00, floatSize)
	FDIV  = encodedBinary("fdiv", 0x6e20fc00, floatSize)
	FMAX  = encodedBinary("fmax", 0x4e20f400, floatSize) // propagates NaN, and puts -0 below +0
	FMIN  = encodedBinary("fmin", 0x4ea0f400, floatSize) // likewise
	FCMEQ = encodedBinary("fcmeq", 0x4e20e400, floatSize)
	FACGE = encodedBinary("facge", 0x6e20ec00, floatSize) // |n| >= |m|

	SCVTF  = encodedUnary("scvtf v%d.4s, v%d.4s", 0x4e21d800)  // from int32 to float32
	FCVTNS = encodedUnary("fcvtns v%d.4s, v%d.4s", 0x4e21a800) // to the nearest int32, with ties to even

	FCVTL  = encodedUnary("fcvtl v%d.4s, v%d.4h", 0x0e217800)  // widens the float16s in the low half of n
	FCVTL2 = encodedUnary("fcvtl2 v%d.4s, v%d.8h", 0x4e217800) // widens those in the high half
	FCVTN  = encodedUnary("fcvtn v%d.4h, v%d.4s", 0x0e216800)  // rounds to float16s in the low half of d
	FCVTN2 = encodedUnary("fcvtn2 v%d.8h, v%d.4s", 0x4e216800) // rounds into the high half
)

// SSHR shifts right, and keeps the sign.
func SSHR(l Lanes, d, n V, bits int) {
	word(0x4f000400|uint32(16<<l-bits)<<16|uint32(n<<5|d), fmt.Sprintf("sshr v%d.%s, v%d.%[2]s, #%[4]d", d, l.arm(), n, bits))
}

// SXTL extends the signs of the lanes of n, whose low half goes to low and whose high half goes to high. The register n must
// differ from low.
func SXTL(l Lanes, low, high, n V) {
	half, size := [...]string{B: "8b", H: "4h", S: "2s"}[l], uint32(8<<l)<<16
	word(0x0f00a400|size|uint32(n<<5|low), fmt.Sprintf("sxtl v%d.%s, v%d.%s", low, (l+1).arm(), n, half))
	word(0x4f00a400|size|uint32(n<<5|high), fmt.Sprintf("sxtl2 v%d.%s, v%d.%s", high, (l+1).arm(), n, l.arm()))
}

// arm spells the lanes in Arm's syntax.
func (l Lanes) arm() string { return [...]string{B: "16b", H: "8h", S: "4s", D: "2d"}[l] }

func integerSize(l Lanes) uint32 { return uint32(l) << 22 }
func floatSize(l Lanes) uint32   { return uint32(l-S) << 22 }

func encodedBinary(name string, opcode uint32, size func(Lanes) uint32) Binary {
	return func(l Lanes, d, n, m V) {
		word(opcode|size(l)|uint32(m<<16|n<<5|d), fmt.Sprintf("%s v%d.%s, v%d.%[3]s, v%[5]d.%[3]s", name, d, l.arm(), n, m))
	}
}

func encodedUnary(format string, opcode uint32) func(d, n V) {
	return func(d, n V) { word(opcode|uint32(n<<5|d), fmt.Sprintf(format, d, n)) }
}

// word emits an encoded instruction, with its text in Arm's syntax as a comment. It exits unless a disassembler reads the
// word as that text.
func word(encoding uint32, text string) {
	decoded, err := arm64asm.Decode(endian.LittleEndian.AppendUint32(nil, encoding))
	if err != nil {
		log.Fatalf("%#08x is not %q: %v", encoding, text, err)
	}
	if read := arm64asm.GNUSyntax(decoded); read != text {
		log.Fatalf("%#08x is %q, and not %q", encoding, read, text)
	}
	Emit("WORD $%#08x // %s", encoding, text)
}
