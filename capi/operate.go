package main

// #include "core.h"
import "C"

import (
	"slices"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// order is an operation from C, whose buffers have been found.
type order struct {
	op               tutti.Op
	isMessage        bool
	onDevice, onHost bool // neither is set if it has no data
	pinned           bool // it has a host buffer that work on its stream may still be using
	stream           gpu.Stream
	factorAt         gpu.Pointer
}

var elementTypes = [...]elem.Type{
	C.ncclInt8: elem.Int8, C.ncclUint8: elem.Uint8, C.ncclInt32: elem.Int32, C.ncclUint32: elem.Uint32, C.ncclInt64: elem.Int64, C.ncclUint64: elem.Uint64,
	C.ncclFloat16: elem.Float16, C.ncclFloat32: elem.Float32, C.ncclFloat64: elem.Float64, C.ncclBfloat16: elem.BFloat16,
	C.ncclFloat8e4m3: elem.Float8E4M3, C.ncclFloat8e5m2: elem.Float8E5M2, C.tuttiInt16: elem.Int16, C.tuttiUint16: elem.Uint16,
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
		if err := c.inService(self); err != nil {
			return err
		}
		var o order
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
		case o.onDevice || o.pinned:
			b := &batch{comm: c, orders: []order{o}}
			b.fence()
			return b.start(self, true).result()
		}
		ctx, cancel := contextOf(self)
		defer cancel()
		c.calls.Add(1)
		defer c.calls.Add(-1)
		return c.explain(c.inner.Do(ctx, o.op))
	})
}

// isEmpty reports whether an operation has a count of 0. A barrier has no count, and in a V form other ranks may have data.
func isEmpty(given *C.operation) bool {
	kind := operation.Kind(given.kind)
	return given.count == 0 && kind != operation.Barrier && !kind.Vector()
}

// skip checks an empty operation and does not run it. As in NCCL, other ranks need not call it.
func (c *comm) skip(o *order) error {
	err := c.inner.Check(o.op)
	if err != nil {
		return err
	}
	return c.explain(c.inner.Err())
}

// side is one buffer of an operation.
type side struct {
	memory.View
	counts, offsets []int
}

// maxCount keeps lengths from overflowing. No buffer is that long.
const maxCount = 1 << 46

func (c *comm) translate(given *C.operation, o *order) error {
	kind, ranks, rank := operation.Kind(given.kind), c.inner.Size(), int(given.rank)
	if kind == operation.Barrier {
		o.op = tutti.Barrier()
		return nil
	}
	typ, err := elementType(given.datatype)
	switch {
	case err != nil:
		return err
	case given.count > maxCount || rank < 0 || rank >= ranks || given.tag < 0:
		return invalid("a count of %d, with rank %d of %d and tag %d", uint64(given.count), rank, ranks, given.tag)
	}
	var r tutti.Reduction
	if kind.Reduces() {
		if r, o.factorAt, err = c.reduction(C.ncclRedOp_t(given.op), typ); err != nil {
			return err
		}
	}
	var to, from side
	to.Data, to.Length, to.Type = given.dst, int(given.count), typ
	from.Data, from.Length, from.Type = given.src, int(given.count), typ
	if isEmpty(given) { // its pointers may be anything
		to.Data, from.Data = nil, nil
	}
	if err := c.measure(given, &to, &from); err != nil {
		return err
	}
	if err = c.locate(&to); err == nil {
		err = c.locate(&from)
	}
	if o.stream, o.onDevice = gpu.Stream(given.stream), to.Device|from.Device != 0; err == nil && o.factorAt != 0 && !o.onDevice && given.count > 0 {
		err = invalid("the scalar is in device memory, and the buffers are not")
	}
	o.isMessage = kind.PointToPoint()
	o.onHost = !o.onDevice && to.Length+from.Length > 0
	o.set(kind, &to, &from, r, rank, int(given.tag))
	return err
}

// measure sets the lengths of the buffers, and empties one that this rank does not use.
func (c *comm) measure(given *C.operation, to, from *side) (err error) {
	kind, ranks, own := operation.Kind(given.kind), c.inner.Size(), c.inner.Rank()
	root := int(given.rank) == own
	switch kind {
	case operation.Send, operation.Reduce, operation.Gather, operation.GatherV:
		if kind == operation.Send || !root {
			to.Data, to.Length = nil, 0
		}
	case operation.Recv, operation.Broadcast, operation.Scatter, operation.ScatterV:
		if kind == operation.Recv || !root {
			from.Data, from.Length = nil, 0
		}
	}
	if kind == operation.AllGather || kind == operation.AllToAll || kind == operation.Gather {
		to.Length *= ranks
	}
	if kind == operation.ReduceScatter || kind == operation.AllToAll || kind == operation.Scatter {
		from.Length *= ranks
	}
	if kind == operation.AllGatherV || kind == operation.AllToAllV || kind == operation.GatherV && root {
		if err = to.cut(given.dst_counts, given.dst_offsets, ranks); err == nil && kind == operation.AllGatherV {
			from.Length = to.counts[own]
		}
	}
	if err == nil && (kind == operation.ReduceScatterV || kind == operation.AllToAllV || kind == operation.ScatterV && root) {
		if err = from.cut(given.src_counts, given.src_offsets, ranks); err == nil && kind == operation.ReduceScatterV {
			to.Length = from.counts[own]
		}
	}
	return err
}

// cut gives a buffer its blocks, and the length that holds them.
func (s *side) cut(counts, offsets *C.size_t, ranks int) error {
	if counts == nil {
		return invalid("the counts are NULL")
	}
	if s.counts, s.Length = slices.Clone(integers(counts, ranks)), 0; offsets != nil {
		s.offsets = slices.Clone(integers(offsets, ranks))
	}
	for i, start := 0, 0; i < ranks; i++ {
		if offsets != nil {
			start = s.offsets[i]
		}
		if uint(s.counts[i]) > maxCount || uint(start) > maxCount {
			return invalid("block %d has %d elements at %d", i, uint(s.counts[i]), uint(start))
		}
		start += s.counts[i]
		s.Length = max(s.Length, start)
	}
	return nil
}

// integers views C's sizes as Go's. One that is too large comes out negative.
func integers(list *C.size_t, count int) []int {
	return unsafe.Slice((*int)(unsafe.Pointer(list)), count)
}

// locate asks the driver where a buffer is, if the rank has a GPU.
func (c *comm) locate(s *side) error {
	if s.Data == nil && s.Length > 0 {
		return invalid("a buffer of %d elements is NULL", s.Length)
	}
	if c.ordinal < 0 || s.Data == nil {
		return nil
	}
	if _, onDevice := cuda.OrdinalOf(s.Data); !onDevice {
		return nil
	}
	bytes, err := cuda.Wrap[byte](c.device, s.Data, s.Size())
	s.Device = memory.Opaque(bytes).View().Device
	return err
}

func (o *order) set(kind operation.Kind, to, from *side, r tutti.Reduction, rank, tag int) {
	dst, src := tutti.Buffer(to.Opaque()), tutti.Buffer(from.Opaque())
	switch kind {
	case operation.Barrier:
		o.op = tutti.Barrier()
	case operation.AllReduce:
		o.op = tutti.AllReduce(dst, src, r)
	case operation.Reduce:
		o.op = tutti.Reduce(dst, src, r, rank)
	case operation.Broadcast:
		o.op = tutti.Broadcast(dst, src, rank)
	case operation.AllGather:
		o.op = tutti.AllGather(dst, src)
	case operation.AllGatherV:
		o.op = tutti.AllGatherV(dst, src, to.counts, to.offsets)
	case operation.ReduceScatter:
		o.op = tutti.ReduceScatter(dst, src, r)
	case operation.ReduceScatterV:
		o.op = tutti.ReduceScatterV(dst, src, from.counts, from.offsets, r)
	case operation.AllToAll:
		o.op = tutti.AllToAll(dst, src)
	case operation.AllToAllV:
		o.op = tutti.AllToAllV(dst, src, to.counts, to.offsets, from.counts, from.offsets)
	case operation.Gather:
		o.op = tutti.Gather(dst, src, rank)
	case operation.GatherV:
		o.op = tutti.GatherV(dst, src, to.counts, to.offsets, rank)
	case operation.Scatter:
		o.op = tutti.Scatter(dst, src, rank)
	case operation.ScatterV:
		o.op = tutti.ScatterV(dst, src, from.counts, from.offsets, rank)
	case operation.Send:
		o.op = tutti.Send(src, rank, tag)
	case operation.Recv:
		o.op = tutti.Recv(dst, rank, tag)
	}
}
