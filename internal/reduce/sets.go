package reduce

import "github.com/tutti-ccl/tutti/internal/elem"

//go:generate go run -C gen ./reduce/amd64 -out ../kernels_amd64.s -stubs ../kernels_amd64.go -pkg reduce
//go:generate go run -C gen ./reduce/arm64

type (
	kernelTable = [elem.Limit][Limit]vectorKernel
	pairTable   = [elem.Limit]pairKernel
)

// A kernelSet is the kernels of one instruction set. The portable code stands in for any that is nil.
type kernelSet struct {
	name  string
	table kernelTable
	pairs pairTable
	copy  copyKernel
}

// kernelSets lists the sets that this processor can run, with the fastest last.
var kernelSets = append([]kernelSet{{name: "portable"}}, vectorSets()...)

// These are the set in use, and its table. Outside tests they are written only at start-up.
var (
	kernels       = kernelSets[len(kernelSets)-1]
	vectorKernels = &kernels.table
)

// Kernels names the instruction set that the kernels use: "AVX-512", "AVX2", "NEON" or "portable".
func Kernels() string { return kernels.name }

// Vectorised reports whether this processor runs vector kernels.
func Vectorised() bool { return len(kernelSets) > 1 }
