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

// place is the GPU of a rank, or the host.
type place struct {
	device  *cuda.Device
	ordinal int // -1 for the host
}

// deviceOf returns the ordinal on which a thread makes things, or -1 for the host.
func deviceOf(self *C.caller) int {
	if self.device == C.TUTTI_CURRENT_DEVICE {
		return cuda.Current()
	}
	return int(self.device)
}

// placeOn falls back to the host only where the program can have no GPU either. Otherwise it would take device pointers for host memory.
func placeOn(ordinal int) (place, error) {
	if ordinal == C.TUTTI_NO_DEVICE {
		return place{nil, -1}, nil
	}
	device, err := cuda.Open(ordinal, cuda.PreferGPU)
	if err != nil {
		return place{}, err
	}
	report := device.Report()
	switch {
	case report.Fallback == nil:
		p := place{device, ordinal}
		p.gpu().OnHold(watchForExit)
		return p, nil
	case cuda.Absent(), !report.Facts.DevicePresent && slices.Contains(environ(), "CUDA_VISIBLE_DEVICES="): // which a broken driver does not read
		return place{device, -1}, nil
	default:
		return place{}, fmt.Errorf("GPU %d cannot be used (for host memory alone, set CUDA_VISIBLE_DEVICES= or call tuttiSetDevice): %w", ordinal, report.Fallback)
	}
}

// gpu returns nil for the host.
func (p place) gpu() *gpu.Device {
	if p.ordinal < 0 {
		return nil
	}
	none, _ := cuda.Wrap[byte](p.device, nil, 0) // an empty buffer is always valid
	return gpu.Of(memory.Opaque(none).View())
}

// settleGPUs is called when something that may have used a GPU has ended. If that was the last, the program is
// free to reset the GPU or to exit. The limit keeps an abort from hanging behind a kernel of the program's that never ends.
func settleGPUs() {
	const limit = 5 * time.Second
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	gpu.Settle(ctx)
}
