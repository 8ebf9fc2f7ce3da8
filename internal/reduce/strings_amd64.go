package reduce

import (
	"math"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/sys"
)

// minStringCopy is the size from which REP MOVSB is the fastest copy. On AMD's Zen 5 it writes whole cache lines without fetching them
// first, which halves the time of a copy to lines that another core has read. Elsewhere it has been slow on such lines, or is unmeasured.
var minStringCopy = func() int {
	if sys.IsZen5() {
		return 5 << 10
	}
	return math.MaxInt
}()

//go:noescape
func copyString(dst, src unsafe.Pointer, size int)
