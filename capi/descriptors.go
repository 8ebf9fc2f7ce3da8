package main

// #include "core.h"
import "C"

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// readAll turns an array of tuttiOp_t into descriptors.
func (c *comm) readAll(given *C.tuttiOp_t, count C.size_t) ([]operation.Op, error) {
	if count > 1<<24 || count > 0 && given == nil {
		return nil, invalid("%d operations at %p", uint64(count), given)
	}
	ops := make([]operation.Op, count)
	for i := range ops {
		if err := c.read(&unsafe.Slice(given, count)[i], &ops[i]); err != nil {
			return nil, err
		}
	}
	return ops, nil
}

// read fills in op, which must be zero. It checks only C's own codes, and leaves the rest to Submit.
func (c *comm) read(given *C.tuttiOp_t, op *operation.Op) error {
	if given.kind < C.tuttiOpBarrier || given.kind > C.tuttiOpRecv {
		return invalid("there is no kind of operation %d", given.kind)
	}
	typ, err := elementType(C.int(given.datatype))
	if err != nil {
		return err
	}
	op.Kind, op.Rank, op.Tag = operation.Kind(given.kind), int(given.rank), int(given.tag)
	if op.Kind.Reduces() {
		var exact C.ncclRedOp_t
		exact, op.Quantization = unquantize(given.op)
		op.Reduction, err = c.readReduction(exact, float64(given.factor), typ)
		if err != nil {
			return err
		}
	}
	op.Dst = memory.View{Data: given.dst.data, Length: int(given.dst.count), Type: typ}
	op.Src = memory.View{Data: given.src.data, Length: int(given.src.count), Type: typ}
	if op.Kind.Vector() {
		op.DstBlocks = c.readLayout(given.dst.counts, given.dst.offsets)
		op.SrcBlocks = c.readLayout(given.src.counts, given.src.offsets)
	}
	if given.onDevice != 0 {
		if c.ordinal < 0 {
			return c.errNoGPU()
		}
		empty, err := cuda.Wrap[byte](c.device, nil, 0)
		if err != nil {
			return err
		}
		device := memory.Opaque(empty).View().Device
		op.Dst.Device, op.Src.Device = device, device
	}
	op.ClearUnused()
	return nil
}

func (c *comm) readReduction(op C.ncclRedOp_t, factor float64, typ elem.Type) (operation.Reduction, error) {
	switch {
	case op == C.tuttiScaledSum:
		return operation.ScaledSum(factor), nil
	case op >= C.ncclNumOps && op < C.tuttiAnd:
		return 0, invalid("a tuttiOp_t takes tuttiScaledSum, and no reduction that was made")
	}
	r, _, err := c.reduction(op, typ)
	return r, err
}

// errNoGPU refuses device memory on a communicator that has no GPU, and says why it has none if that is known.
func (c *comm) errNoGPU() error {
	if c.device == nil {
		return invalid("this communicator has no GPU")
	}
	return invalid("this communicator has no GPU: %v", c.device.Report().Fallback)
}
