//go:build !nocuda

package cuda

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/topo"
)

func init() { topo.VisibleGPUs = visibleGPUs }

// visibleGPUs implements [topo.VisibleGPUs]. It creates no context. A driver that cannot be started shows no GPU, and
// the probe says why.
func visibleGPUs() ([]topo.GPU, error) {
	gpus := make([]topo.GPU, Count())
	for ordinal := range gpus {
		address, err := pciAddressOf(ordinal)
		if err != nil {
			return nil, fmt.Errorf("the PCI address of GPU %d is unknown: %w", ordinal, err)
		}
		gpus[ordinal].Address = address
		gpus[ordinal].Model, _, _ = installed.describe(ordinal) // the name is only for reports
	}
	if len(gpus) < 2 {
		return gpus, nil
	}
	if err := findNVLinkPeers(gpus); err != nil {
		return gpus, fmt.Errorf("NVLink is unknown, so GPUs may be nearer to each other than shown: %w", err)
	}
	return gpus, nil
}

func pciAddressOf(ordinal int) (topo.PCIAddress, error) {
	device, err := deviceAt(ordinal)
	if err != nil {
		return 0, err
	}
	var text [32]byte
	if err := cuDeviceGetPCIBusID.call(uintptr(unsafe.Pointer(&text)), uintptr(len(text)), device); err != nil {
		return 0, err
	}
	return topo.ParsePCIAddress(unix.ByteSliceToString(text[:]))
}
