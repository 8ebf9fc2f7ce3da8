package main

// #include "core.h"
import "C"

import (
	"cmp"
	"context"
	"slices"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// notePinned finds out whether an operation on host memory must wait for its
// stream. NCCL takes pinned memory, in stream order like any other.
func (c *comm) notePinned(given *C.operation, o *ncclOp) error {
	if !o.onHost || c.ordinal < 0 {
		return nil
	}
	device := c.gpu()
	o.pinned = device.IsPinned(gpu.Pointer(uintptr(given.src))) || device.IsPinned(gpu.Pointer(uintptr(given.dst)))
	if !o.pinned {
		return nil
	}
	switch capture, err := device.Inspect(o.stream); {
	case err != nil:
		return invalid("%v", err)
	case capture != 0:
		return invalid("the stream is being captured, and a graph can replay only operations on device memory")
	}
	return nil
}

func (b *batch) hasPinned() bool {
	return slices.ContainsFunc(b.ops, func(o ncclOp) bool { return o.pinned })
}

// fence notes how far the streams of a batch's pinned buffers must get before it can start.
func (b *batch) fence() {
	var fenced []gpu.Stream
	for _, o := range b.ops {
		if !o.pinned || slices.Contains(fenced, o.stream) {
			continue
		}
		fenced = append(fenced, o.stream)
		f, err := b.comm.gpu().NewFence(o.stream)
		if err != nil {
			b.fenceErr = err
			return
		}
		b.fences = append(b.fences, f)
	}
}

func (b *batch) awaitFences(ctx context.Context) error {
	err := b.fenceErr
	for _, f := range b.fences {
		err = cmp.Or(err, f.Wait(b.comm.reasonToStop(ctx)))
	}
	return err
}
