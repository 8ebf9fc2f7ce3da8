//go:build !nocuda

package cuda

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/topo"
)

func TestNVMLKnowsTheDriversAddressesOnAGPU(t *testing.T) {
	if Count() == 0 {
		t.Skip("needs a GPU")
	}
	gpus, err := topo.VisibleGPUs()
	if err != nil || len(gpus) != Count() || gpus[0].Model == "" {
		t.Fatalf("got %+v, %v", gpus, err)
	}
	// VisibleGPUs does not ask NVML about a lone GPU.
	if err := findNVLinkPeers(gpus[:1]); err != nil {
		t.Error(err)
	}
}
