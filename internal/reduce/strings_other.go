//go:build !amd64

package reduce

import (
	"math"
	"unsafe"
)

// Only amd64 has instructions that copy strings.
const minStringCopy = math.MaxInt

func copyString(dst, src unsafe.Pointer, size int) {
	copy(unsafe.Slice((*byte)(dst), size), unsafe.Slice((*byte)(src), size))
}
