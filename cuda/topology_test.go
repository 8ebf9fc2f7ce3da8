//go:build !nocuda

package cuda

import (
	"testing"

	"github.com/tutti-ccl/tutti/internal/gpu"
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

func TestAdaptersAreToldWhereTheGPUIsOnAGPU(t *testing.T) {
	onAGPU(t, "a", func(w *world) {
		described := gpu.Of(viewOf(w.alloc(1))).ForAdapters()
		w.Logf("%s needs a flush: %v; dmabuf: %v, %v", described.PCIAddress, described.NeedsFlush, described.Sample.Dmabuf, described.Sample.NoDmabuf)
		address, err := pciAddressOf(0)
		w.must(err)
		if described.PCIAddress != address.String() || (described.Sample.Dmabuf == nil) == (described.Sample.NoDmabuf == nil) {
			w.Error("the description is incomplete")
		}
	})
}
