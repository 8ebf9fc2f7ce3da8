//go:build !nocuda

package cuda

import (
	"fmt"
	"sync"

	"github.com/ebitengine/purego"

	"github.com/tutti-ccl/tutti/internal/topo"
)

// nvml holds the entry points of NVIDIA's management library, which comes with the driver but may be missing from a
// container. It is needed because the CUDA driver says whether two GPUs can be peers, but not over what kind of link.
type nvml struct {
	start, shutdown func() int32
	errorString     func(code int32) string
	deviceAt        func(pciAddress string, device *uintptr) int32
	peerStatus      func(a, b uintptr, capability int32, status *int32) int32
}

// These are NVML_ERROR_NOT_SUPPORTED, NVML_P2P_CAPS_INDEX_NVLINK and NVML_P2P_STATUS_OK.
const (
	nvmlNotSupported = 3
	nvmlOverNVLink   = 2
	nvmlPeersOK      = 0
)

var bindNVML = sync.OnceValues(func() (*nvml, error) {
	handle, err := purego.Dlopen("libnvidia-ml.so.1", purego.RTLD_NOW)
	if err != nil {
		return nil, err
	}
	n := new(nvml)
	for name, entry := range map[string]any{
		"nvmlInit_v2":                      &n.start,
		"nvmlShutdown":                     &n.shutdown,
		"nvmlErrorString":                  &n.errorString,
		"nvmlDeviceGetHandleByPciBusId_v2": &n.deviceAt,
		"nvmlDeviceGetP2PStatus":           &n.peerStatus,
	} {
		address, err := purego.Dlsym(handle, name)
		if err != nil {
			return nil, err
		}
		purego.RegisterFunc(entry, address)
	}
	return n, nil
})

func (n *nvml) failure(code int32) error {
	return fmt.Errorf("NVML: %s (%d)", n.errorString(code), code)
}

// findNVLinkPeers fills in each GPU's NVLink peers. It names GPUs by PCI address, since NVML's numbers are not CUDA's ordinals.
func findNVLinkPeers(gpus []topo.GPU) error {
	n, err := bindNVML()
	if err != nil {
		return err
	}
	if code := n.start(); code != 0 {
		return n.failure(code)
	}
	defer n.shutdown() // NVML counts its users, so the program's own use of it goes on
	devices := make([]uintptr, len(gpus))
	for i := range gpus {
		if code := n.deviceAt(gpus[i].Address.String(), &devices[i]); code != 0 {
			return n.failure(code)
		}
		for j := range i {
			var status int32
			code := n.peerStatus(devices[i], devices[j], nvmlOverNVLink, &status)
			if code != 0 && code != nvmlNotSupported {
				return n.failure(code)
			}
			if code == 0 && status == nvmlPeersOK {
				gpus[i].NVLinkPeers = append(gpus[i].NVLinkPeers, gpus[j].Address)
				gpus[j].NVLinkPeers = append(gpus[j].NVLinkPeers, gpus[i].Address)
			}
		}
	}
	return nil
}
