//go:build !nocuda

package cuda

import (
	"embed"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

//go:embed kernels/*.ptx
var kernels embed.FS

// installed is the machine's driver. It is nil in a build with the tag nocuda.
var installed system = new(library)

func ptx(f gpu.Family) []byte {
	text, _ := kernels.ReadFile("kernels/" + f.String() + ".ptx") // the probe reports one that is missing
	return text
}
