package reduce

import (
	"golang.org/x/sys/cpu"

	"github.com/tutti-ccl/tutti/internal/elem"
)

func vectorSets() []kernelSet {
	if !cpu.X86.HasAVX2 || !hasF16C() {
		return nil
	}
	avx2 := kernelSet{
		name: "AVX2", table: tableAVX2, copy: copyAVX2,
		pairs: pairTable{elem.Float32: sumPairFloat32AVX2, elem.Float16: sumPairFloat16AVX2, elem.BFloat16: sumPairBFloat16AVX2},
	}
	// The kernels do not use VBMI2. The Xeons that lack it lower their clocks for 512-bit arithmetic, which would slow the
	// rest of the program.
	if !cpu.X86.HasAVX512F || !cpu.X86.HasAVX512DQ || !cpu.X86.HasAVX512VBMI2 {
		return []kernelSet{avx2}
	}
	avx512 := kernelSet{
		name: "AVX-512", table: tableAVX2, copy: copyAVX512,
		pairs: pairTable{elem.Float32: sumPairFloat32AVX512, elem.Float16: sumPairFloat16AVX512, elem.BFloat16: sumPairBFloat16AVX512},
	}
	for typ, row := range &tableAVX512 {
		if row[Sum] != nil {
			avx512.table[typ][Sum] = row[Sum]
		}
	}
	return []kernelSet{avx2, avx512}
}
