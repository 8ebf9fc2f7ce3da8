#include "textflag.h"

TEXT ·Relax(SB), NOSPLIT, $0-0
	PAUSE
	RET

TEXT ·PrefetchForWrite(SB), NOSPLIT, $0-16
	MOVQ at+0(FP), AX
	MOVQ size+8(FP), CX

line:
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX)
	ADDQ $64, AX
	SUBQ $64, CX
	JG   line
	RET

TEXT ·isIntel(SB), NOSPLIT, $0-1
	XORL  AX, AX
	CPUID
	CMPL  BX, $0x756e6547 // "Genu"
	SETEQ ret+0(FP)
	RET

TEXT ·cpuFamily(SB), NOSPLIT, $0-8
	MOVL    $1, AX
	CPUID
	MOVL    AX, BX
	SHRL    $8, AX
	ANDL    $0xf, AX
	SHRL    $20, BX
	MOVBLZX BX, BX // the extended family, which is 0 unless the family's own bits are all set
	ADDL    BX, AX
	MOVQ    AX, ret+0(FP)
	RET
