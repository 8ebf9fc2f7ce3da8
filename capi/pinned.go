package main

// #include "core.h"
import "C"

import (
	"cmp"
	"context"
	"slices"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// notePinned finds out whether an operation on host memory must wait for its stream. NCCL takes pinned memory, in stream order like any other.
func (c *comm) notePinned(given *C.operation, o *order) error {
	if !o.onHost || c.ordinal < 0 {
		return nil
	}
	device := c.gpu()
	o.pinned = device.IsPinned(gpu.Pointer(uintptr(given.src))) || device.IsPinned(gpu.Pointer(uintptr(given.dst)))
	if !o.pinned {
		return nil
	}
	if err := device.Accepts(o.stream); err != nil {
		return invalid("%v", err)
	}
	return nil
}

// awaitPinned returns once the streams of a batch's pinned buffers have done their earlier work.
func (b *batch) awaitPinned(ctx context.Context) error {
	var awaited []gpu.Stream
	for _, o := range b.orders {
		if !o.pinned || slices.Contains(awaited, o.stream) {
			continue
		}
		awaited = append(awaited, o.stream)
		if err := b.comm.gpu().Await(o.stream, func() error { return cmp.Or(ctx.Err(), b.comm.inner.Err()) }); err != nil {
			return err
		}
	}
	return nil
}
