//go:build nocuda

package cuda

import "github.com/tutti-ccl/tutti/internal/gpu"

var installed system

func ptx(gpu.Family) []byte { return nil }
