#include "textflag.h"

TEXT ·Relax(SB), NOSPLIT, $0-0
	YIELD
	RET

TEXT ·PrefetchForWrite(SB), NOSPLIT, $0-16
	MOVD at+0(FP), R0
	MOVD size+8(FP), R1

line:
	PRFM (R0), PSTL1KEEP
	ADD  $64, R0
	SUBS $64, R1
	BGT  line
	RET

TEXT ·isIntel(SB), NOSPLIT, $0-1
	MOVB ZR, ret+0(FP)
	RET

TEXT ·Fence(SB), NOSPLIT, $0-0
	DMB $11 // ISH
	RET

TEXT ·cpuFamily(SB), NOSPLIT, $0-8
	MOVD ZR, ret+0(FP)
	RET
