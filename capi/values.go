package main

// #include "core.h"
import "C"

import (
	"slices"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// readAll turns an array of tuttiOp_t into operations.
func (c *comm) readAll(given *C.tuttiOp_t, count C.size_t) (ops []tutti.Op, err error) {
	if count > 1<<24 || count > 0 && given == nil {
		return nil, invalid("%d operations at %p", uint64(count), given)
	}
	ops = make([]tutti.Op, count)
	for i := range ops {
		ops[i], err = c.read(&unsafe.Slice(given, count)[i])
		if err != nil {
			return nil, err
		}
	}
	return ops, nil
}

// read checks only what package tutti could not.
func (c *comm) read(given *C.tuttiOp_t) (tutti.Op, error) {
	kind := operation.Kind(given.kind)
	if given.kind < C.tuttiOpBarrier || given.kind > C.tuttiOpRecv {
		return tutti.Op{}, invalid("there is no kind of operation %d", given.kind)
	}
	typ, err := elementType(C.int(given.datatype))
	r := tutti.ScaledSum(float64(given.factor))
	if err == nil && kind.Reduces() && given.op != C.tuttiScaledSum {
		if given.op >= C.ncclNumOps && given.op < C.tuttiAnd {
			return tutti.Op{}, invalid("a tuttiOp_t takes tuttiScaledSum, and no reduction that was made")
		}
		r, _, err = c.reduction(given.op, typ)
	}
	var to, from side
	if err == nil {
		err = c.readSide(&to, &given.dst, typ, given.onDevice != 0)
	}
	if err == nil {
		err = c.readSide(&from, &given.src, typ, given.onDevice != 0)
	}
	var o order
	o.set(kind, &to, &from, r, int(given.rank), int(given.tag))
	return o.op, err
}

func (c *comm) readSide(s *side, given *C.tuttiSide_t, typ elem.Type, onDevice bool) error {
	s.Data, s.Length, s.Type = given.data, int(given.count), typ
	if given.counts != nil {
		s.counts = slices.Clone(integers(given.counts, c.inner.Size()))
	}
	if given.offsets != nil {
		s.offsets = slices.Clone(integers(given.offsets, c.inner.Size()))
	}
	if !onDevice {
		return nil
	}
	if c.ordinal < 0 {
		return invalid("this communicator has no GPU%s", c.whyNoGPU())
	}
	none, err := cuda.Wrap[byte](c.device, nil, 0)
	s.Device = memory.Opaque(none).View().Device
	return err
}

func (c *comm) whyNoGPU() string {
	if c.device == nil {
		return ""
	}
	return ": " + c.device.Report().Fallback.Error()
}
