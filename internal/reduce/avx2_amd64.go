package reduce

import "golang.org/x/sys/cpu"

//go:generate go run -C gen . -out ../kernels_amd64.s -stubs ../kernels_amd64.go -table ../table_amd64.go -pkg reduce

func init() {
	if cpu.X86.HasAVX2 && hasF16C() {
		vectorKernels = avx2Kernels
		vectorCopy = copyAVX2
	}
}
