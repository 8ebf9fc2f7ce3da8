package main

// #include "core.h"
import "C"

import (
	"slices"
	"unsafe"

	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// This file runs the operations of NCCL's form, such as ncclAllReduce. Their arguments say neither
// how long the buffers are nor where they are, so both are worked out here. operation.Op.Check does the rest of the checking.

// ncclOp is an operation of NCCL's form, with what has been found out about its buffers.
type ncclOp struct {
	op               operation.Op
	onDevice, onHost bool // neither is set if it has no data
	pinned           bool // it has a host buffer that work on its stream may still be using
	stream           gpu.Stream
	factorAt         gpu.Pointer // where the factor of its ScaledSum is in device memory, or 0
}

// maxCount keeps lengths from overflowing. No buffer is that long.
const maxCount = 1 << 46

var elementTypes = [...]elem.Type{
	C.ncclInt8: elem.Int8, C.tuttiInt16: elem.Int16, C.ncclInt32: elem.Int32, C.ncclInt64: elem.Int64,
	C.ncclUint8: elem.Uint8, C.tuttiUint16: elem.Uint16, C.ncclUint32: elem.Uint32, C.ncclUint64: elem.Uint64,
	C.ncclFloat16: elem.Float16, C.ncclFloat32: elem.Float32, C.ncclFloat64: elem.Float64, C.ncclBfloat16: elem.BFloat16,
	C.ncclFloat8e4m3: elem.Float8E4M3, C.ncclFloat8e5m2: elem.Float8E5M2,
}

func elementType(datatype C.int) (elem.Type, error) {
	if datatype < 0 || int(datatype) >= len(elementTypes) || elementTypes[datatype] == elem.None {
		return elem.None, invalid("there is no data type %d", datatype)
	}
	return elementTypes[datatype], nil
}

//export coreOperate
func coreOperate(self *C.caller, given *C.operation) C.ncclResult_t {
	return with(self, &comms, given.comm, func(c *comm) error {
		if err := c.awaitUsable(self); err != nil {
			return err
		}
		var o ncclOp
		if err := c.translate(given, &o); err != nil {
			return err
		}
		if err := c.notePinned(given, &o); err != nil {
			return err
		}
		switch {
		case isEmpty(given):
			return c.skip(&o)
		case self.depth > 0:
			return groupOf(self).add(c, &o)
		case c.launch(self, &o):
			return c.explain(c.runtime.Err())
		case o.onDevice || o.pinned:
			return c.runOnStream(self, &o)
		}
		ctx, cancel := contextOf(self)
		defer cancel()
		c.calls.Add(1)
		defer c.calls.Add(-1)
		return c.explain(c.runtime.Do(ctx, o.alone()))
	})
}

// alone returns the descriptor as a list of one, without copying it.
func (o *ncclOp) alone() []operation.Op { return unsafe.Slice(&o.op, 1) }

// runOnStream runs an operation that is in the order of its stream, as a batch of one.
func (c *comm) runOnStream(self *C.caller, o *ncclOp) error {
	if o.pinned { // a bad argument must be refused before the wait for the stream
		if err := c.runtime.Check(o.alone()); err != nil {
			return err
		}
	}
	b := &batch{comm: c, ops: []ncclOp{*o}}
	b.fence()
	return b.start(self, true, false).result()
}

// isEmpty reports whether an operation has a count of 0. A barrier has no count, and in a V form other ranks may have data.
func isEmpty(given *C.operation) bool {
	kind := operation.Kind(given.kind)
	return given.count == 0 && kind != operation.Barrier && !kind.Vector()
}

// skip checks an empty operation and does not run it. As in NCCL, other ranks need not call it.
func (c *comm) skip(o *ncclOp) error {
	err := c.runtime.Check(o.alone())
	if err != nil {
		return err
	}
	return c.explain(c.runtime.Err())
}

// translate fills in o, which must be zero.
func (c *comm) translate(given *C.operation, o *ncclOp) error {
	op := &o.op
	op.Kind = operation.Kind(given.kind)
	if op.Kind == operation.Barrier {
		return nil
	}
	typ, err := elementType(given.datatype)
	if err != nil {
		return err
	}
	if given.count > maxCount {
		return invalid("a count of %d", uint64(given.count))
	}
	if op.Kind.Reduces() {
		var exact C.ncclRedOp_t
		exact, op.Quantization = unquantize(C.ncclRedOp_t(given.op))
		op.Reduction, o.factorAt, err = c.reduction(exact, typ)
		if err != nil {
			return err
		}
	}
	op.Rank, op.Tag = int(given.rank), int(given.tag)
	op.Dst = memory.View{Data: given.dst, Length: int(given.count), Type: typ}
	op.Src = memory.View{Data: given.src, Length: int(given.count), Type: typ}
	if isEmpty(given) { // its pointers may be anything
		op.Dst.Data, op.Src.Data = nil, nil
	}
	if err := c.measure(given, op); err != nil {
		return err
	}
	if err := c.locate(&op.Dst); err != nil {
		return err
	}
	if err := c.locate(&op.Src); err != nil {
		return err
	}
	op.ClearUnused()

	o.stream = gpu.Stream(given.stream)
	o.onDevice = op.Dst.Device|op.Src.Device != 0
	o.onHost = !o.onDevice && op.Dst.Length+op.Src.Length > 0
	if o.factorAt != 0 && !o.onDevice && given.count > 0 {
		return invalid("the scalar is in device memory, and the buffers are not")
	}
	return nil
}

// measure turns the call's count, which both buffers have as their length, into the lengths that their roles imply.
func (c *comm) measure(given *C.operation, op *operation.Op) error {
	own := c.runtime.Rank()
	dst, src := op.Roles(own)
	if err := c.measureBuffer(op.Kind, dst, &op.Dst, &op.DstBlocks, given.dst_counts, given.dst_offsets); err != nil {
		return err
	}
	if err := c.measureBuffer(op.Kind, src, &op.Src, &op.SrcBlocks, given.src_counts, given.src_offsets); err != nil {
		return err
	}
	// Where all ranks give all the counts, a buffer that is one block is as long as this rank's block of the other.
	if op.Kind.Vector() && !op.Kind.Pairwise() {
		if dst == operation.Whole {
			op.Dst.Length = op.SrcBlocks.Counts[own]
		} else {
			op.Src.Length = op.DstBlocks.Counts[own]
		}
	}
	return nil
}

func (c *comm) measureBuffer(
	kind operation.Kind, role operation.Role, buffer *memory.View, blocks *operation.Layout, counts, offsets *C.size_t,
) (err error) {
	switch {
	case role == operation.Unused: // its pointer may be anything
		buffer.Data, buffer.Length = nil, 0
	case role == operation.Whole:
	case !kind.Vector():
		buffer.Length *= c.runtime.Size()
	case counts == nil:
		return invalid("the counts are NULL")
	default:
		*blocks = c.readLayout(counts, offsets)
		buffer.Length, err = extent(blocks)
	}
	return err
}

// readLayout copies a count and an offset for each rank. Either list may be NULL.
func (c *comm) readLayout(counts, offsets *C.size_t) operation.Layout {
	read := func(list *C.size_t) []int {
		if list == nil {
			return nil
		}
		return slices.Clone(integers(list, c.runtime.Size()))
	}
	return operation.Layout{Counts: read(counts), Offsets: read(offsets)}
}

// integers views C's sizes as Go's. One that is too large comes out negative.
func integers(list *C.size_t, count int) []int {
	return unsafe.Slice((*int)(unsafe.Pointer(list)), count)
}

// extent returns the length of the shortest buffer that holds all blocks.
func extent(blocks *operation.Layout) (length int, err error) {
	start := 0
	for i, count := range blocks.Counts {
		if blocks.Offsets != nil {
			start = blocks.Offsets[i]
		}
		if uint(count) > maxCount || uint(start) > maxCount {
			return 0, invalid("block %d has %d elements at %d", i, uint(count), uint(start))
		}
		start += count
		length = max(length, start)
	}
	return length, nil
}

// locate asks the driver whether a buffer is in device memory, if the rank has a GPU.
func (c *comm) locate(buffer *memory.View) error {
	if c.ordinal < 0 || buffer.Data == nil {
		return nil
	}
	onDevice := c.gpu().View(gpu.AddressOf(*buffer), max(buffer.Length, 1), buffer.Type)
	_, err := c.gpu().Locate(onDevice)
	if err == nil {
		buffer.Device = onDevice.Device
		return nil
	}
	if _, onDevice := cuda.OrdinalOf(buffer.Data); !onDevice {
		return nil
	}
	bytes, err := cuda.Wrap[byte](c.device, buffer.Data, buffer.Size()) // which words the error for the caller
	buffer.Device = memory.Opaque(bytes).View().Device
	return err
}
