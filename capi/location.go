package main

// #include "core.h"
import "C"

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
)

// location is the GPU of a rank, or the host.
type location struct {
	device  *cuda.Device // nil if the program asked for no GPU; on the host otherwise, it knows why there is none
	ordinal int          // -1 for the host
	onGPU   *gpu.Device  // nil for the host
}

// deviceOf returns the ordinal on which a thread makes things, or -1 for the host.
func deviceOf(self *C.caller) int {
	if self.device == C.TUTTI_CURRENT_DEVICE {
		return cuda.Current()
	}
	return int(self.device)
}

// locationOf opens a GPU. It falls back to the host only where the program can have no
// GPU either. Otherwise it would take device pointers for host memory.
func locationOf(ordinal int) (location, error) {
	if ordinal == C.TUTTI_NO_DEVICE {
		return location{ordinal: -1}, nil
	}
	device, err := cuda.Open(ordinal, cuda.PreferGPU)
	if err != nil {
		return location{}, err
	}
	report := device.Report()
	switch {
	case report.Fallback == nil:
		none, _ := cuda.Wrap[byte](device, nil, 0) // an empty buffer is always valid
		p := location{device, ordinal, gpu.Of(memory.Opaque(none).View())}
		p.gpu().OnHold(watchForExit)
		return p, nil
	case cuda.Absent(), !report.Facts.DevicePresent && slices.Contains(environ(), "CUDA_VISIBLE_DEVICES="):
		// The variable is tested here too, because a broken driver does not read it.
		return location{device: device, ordinal: -1}, nil
	default:
		return location{}, fmt.Errorf("GPU %d cannot be used (for host memory alone, set CUDA_VISIBLE_DEVICES= or call tuttiSetDevice): %w",
			ordinal, report.Fallback)
	}
}

// gpu returns the device, or nil for the host.
func (p location) gpu() *gpu.Device { return p.onGPU }

// settleGPUs is called when something that may have used a GPU has ended. If that was the last, the program is
// free to reset the GPU or to exit. The limit keeps an abort from hanging behind a kernel of the program's that never ends.
func settleGPUs() {
	const limit = 5 * time.Second
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	gpu.Settle(ctx)
}
