package main

// #include "core.h"
import "C"

import "github.com/tutti-ccl/tutti/cuda"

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

func placeOn(ordinal int) (place, error) {
	if ordinal == C.TUTTI_NO_DEVICE {
		return place{nil, -1}, nil
	}
	device, err := cuda.Open(ordinal, cuda.PreferGPU)
	if err == nil && device.Report().Backend != cuda.CUDA {
		ordinal = -1
	}
	return place{device, ordinal}, err
}
