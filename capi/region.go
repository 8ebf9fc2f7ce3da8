package main

// #include "core.h"
import "C"

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"sync"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/transfer"
)

// region is what a tuttiRegion_t stands for.
type region struct {
	*transfer.Region
	agent  *agent
	grants handleSet
}

// grant is what a tuttiGrant_t stands for.
type grant struct {
	*transfer.Grant
	region *region
}

var (
	regions = table[region]{what: "region"}
	grants  = table[grant]{what: "grant"}
)

// handleSet is the handles that end with an agent or a region. It spares a search of the whole table for them.
type handleSet struct {
	mu      sync.Mutex
	handles map[C.uintptr_t]struct{}
}

func (s *handleSet) add(handle C.uintptr_t) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.handles == nil {
		s.handles = make(map[C.uintptr_t]struct{})
	}
	s.handles[handle] = struct{}{}
}

func (s *handleSet) remove(handle C.uintptr_t) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.handles, handle)
}

func (s *handleSet) takeAll() map[C.uintptr_t]struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := s.handles
	s.handles = nil
	return all
}

func putHandle(into *C.tuttiHandle_t, h transfer.Handle) {
	text, _ := h.MarshalText()
	putString(&into.text[0], len(into.text), string(text))
}

func handleAt(from *C.tuttiHandle_t) (h transfer.Handle, err error) {
	if from == nil {
		return h, invalid("the handle is NULL")
	}
	text, _, _ := bytes.Cut(unsafe.Slice((*byte)(unsafe.Pointer(from)), len(from.text)), []byte{0})
	return h, h.UnmarshalText(text)
}

// bufferAt returns a view of bytes on the host, or on whichever GPU has them.
func bufferAt(memory unsafe.Pointer, size int) (tutti.Buffer, error) {
	ordinal, onDevice := cuda.OrdinalOf(memory)
	if !onDevice {
		return tutti.BufferAt[byte](memory, size), nil
	}
	device, err := cuda.Open(ordinal, cuda.RequireGPU)
	if err != nil {
		return tutti.Buffer{}, err
	}
	return cuda.Wrap[byte](device, memory, size)
}

//export coreRegister
func coreRegister(
	self *C.caller, out *C.uintptr_t, agent C.uintptr_t, name *C.char,
	memory unsafe.Pointer, size C.size_t, access C.int, l *C.tuttiLayout_t,
) C.ncclResult_t {
	return produce(self, out, func() error {
		a, err := agents.get(agent)
		if err != nil {
			return err
		}
		buffer, err := bufferAt(memory, int(size))
		if err != nil {
			return err
		}
		layout := transfer.Layout{Layers: 1, Blocks: 1, BlockSize: int(size)}
		if l != nil {
			layout = transfer.Layout{
				Layers: int(l.layers), Blocks: int(l.blocks), BlockSize: int(l.blockSize),
				LayerStride: int(l.layerStride), BlockStride: int(l.blockStride),
			}
		}
		r, err := a.RegisterCache(C.GoString(name), buffer, transfer.Access(access), layout)
		if err == nil {
			*out = regions.add(&region{Region: r, agent: a})
			a.regions.add(*out)
		}
		return err
	})
}

//export coreRegionHandle
func coreRegionHandle(self *C.caller, handle C.uintptr_t, into *C.tuttiHandle_t) C.ncclResult_t {
	return with(self, &regions, handle, func(r *region) error {
		if into == nil {
			return errNullOutput
		}
		putHandle(into, r.Handle())
		return nil
	})
}

//export coreRevoke
func coreRevoke(self *C.caller, handle C.uintptr_t) C.ncclResult_t {
	return with(self, &regions, handle, func(r *region) error {
		r.Revoke()
		return nil
	})
}

//export coreDeregister
func coreDeregister(self *C.caller, handle C.uintptr_t) C.ncclResult_t {
	return with(self, &regions, handle, func(r *region) error {
		r.Deregister()
		dropRegion(handle)
		return nil
	})
}

// dropRegion destroys the handles of a region and of its grants.
func dropRegion(handle C.uintptr_t) {
	r, err := regions.take(handle)
	if err != nil {
		return // another thread has done it
	}
	r.agent.regions.remove(handle)
	for g := range r.grants.takeAll() {
		_, _ = grants.take(g)
	}
}

//export coreGrant
func coreGrant(
	self *C.caller, out *C.uintptr_t, into *C.tuttiHandle_t, handle C.uintptr_t, access C.int, blocks *C.size_t, count C.size_t,
) C.ncclResult_t {
	return produce(self, out, func() error {
		r, err := regions.get(handle)
		switch {
		case err != nil:
			return err
		case into == nil:
			return errNullOutput
		case count > maxCount || count > 0 && blocks == nil:
			return invalid("%d blocks at %p", uint64(count), blocks)
		}
		g, err := r.Grant(transfer.Access(access), integers(blocks, int(count)))
		if errors.Is(err, transfer.ErrReadOnly) {
			return invalid("%v", err)
		}
		if err == nil {
			*out = grants.add(&grant{g, r})
			r.grants.add(*out)
			putHandle(into, g.Handle())
		}
		return err
	})
}

//export coreRevokeGrant
func coreRevokeGrant(self *C.caller, handle C.uintptr_t) C.ncclResult_t {
	return with(self, &grants, handle, func(g *grant) error {
		g.Revoke()
		g.region.grants.remove(handle)
		_, _ = grants.take(handle)
		return nil
	})
}

//export coreHandleInfo
func coreHandleInfo(self *C.caller, from *C.tuttiHandle_t, peer *C.char, size *C.size_t, layout *C.tuttiLayout_t) C.ncclResult_t {
	return serve(self, func() error {
		h, err := handleAt(from)
		if err != nil || size == nil {
			return cmp.Or(err, errNullOutput)
		}
		*size = C.size_t(h.Size())
		if peer != nil {
			putString(peer, C.TUTTI_ADDRESS_BYTES, h.Peer())
		}
		if layout != nil {
			l := h.Layout()
			*layout = C.tuttiLayout_t{
				C.size_t(l.Layers), C.size_t(l.Blocks), C.size_t(l.BlockSize), C.size_t(l.LayerStride), C.size_t(l.BlockStride),
			}
		}
		return nil
	})
}

//export coreTransfer
func coreTransfer(
	self *C.caller, push C.int, local C.uintptr_t, remote *C.tuttiHandle_t, what *C.tuttiTransfer_t, out *C.uintptr_t,
) C.ncclResult_t {
	if out != nil {
		*out = 0
	}
	return with(self, &regions, local, func(r *region) error {
		op, err := transferOf(push != 0, r.Region, remote, what)
		if err != nil {
			return err
		}
		ctx, cancel := cancellable(self)
		started := r.agent.Start(ctx, op)
		wait := func() error {
			defer cancel()
			return started.Wait(context.Background())
		}
		if out == nil {
			return wait()
		}
		*out = requests.add(inBackground(wait, cancel))
		return nil
	})
}

func transferOf(push bool, local *transfer.Region, remote *C.tuttiHandle_t, what *C.tuttiTransfer_t) (op transfer.Op, err error) {
	h, err := handleAt(remote)
	switch {
	case err != nil:
		return op, err
	case what == nil || what.count > 0 && what.ranges == nil && (what.dstBlocks == nil || what.srcBlocks == nil):
		return op, invalid("the transfer, or one of its lists, is NULL")
	case what.count > transfer.MaxPieces || what.noteSize > transfer.MaxNote:
		return op, invalid("%d pieces and a note of %d bytes; the limits are %d and %d",
			uint64(what.count), uint64(what.noteSize), transfer.MaxPieces, transfer.MaxNote)
	case what.ranges != nil || what.count == 0:
		ranges := unsafe.Slice((*transfer.Range)(unsafe.Pointer(what.ranges)), what.count)
		if push {
			op = transfer.Push(h, local, ranges...)
		} else {
			op = transfer.Pull(local, h, ranges...)
		}
	default:
		count := int(what.count)
		blocks := transfer.Blocks{
			Dst: integers(what.dstBlocks, count), Src: integers(what.srcBlocks, count),
			FirstLayer: int(what.firstLayer), Layers: int(what.layers),
		}
		if push {
			op = transfer.PushBlocks(h, local, blocks)
		} else {
			op = transfer.PullBlocks(local, h, blocks)
		}
	}
	if what.note != nil {
		op = op.Notify(unsafe.Slice((*byte)(what.note), what.noteSize))
	}
	return op, nil
}
