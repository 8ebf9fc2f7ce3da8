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
