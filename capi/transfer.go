package main

// #include "core.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/tutti-ccl/tutti/cuda"
	"github.com/tutti-ccl/tutti/transfer"
)

// run starts a transfer, and gives out its request, or waits for it if out is NULL.
func (a *agent) run(self *C.caller, op transfer.Op, out *C.uintptr_t) error {
	ctx, cancel := cancellable(self)
	started := a.Start(ctx, op)
	result := func() error {
		defer cancel()
		return started.Wait(context.Background())
	}
	if out == nil {
		return result()
	}
	*out = requests.add(&request{done: started.Done(), result: result, cancel: cancel})
	return nil
}

func clearRequest(out *C.uintptr_t) {
	if out != nil {
		*out = 0
	}
}

//export coreTransfer
func coreTransfer(
	self *C.caller, push C.int, local C.uintptr_t, remote *C.tuttiHandle_t,
	what *C.tuttiTransfer_t, options *C.tuttiTransferOptions_t, after C.uintptr_t, out *C.uintptr_t,
) C.ncclResult_t {
	clearRequest(out)
	return with(self, &regions, local, func(r *region) error {
		if options == nil {
			options = new(C.tuttiTransferOptions_t)
		}
		op, err := transferOf(push != 0, r.Region, remote, what, options)
		if err == nil {
			op, err = withConditions(op, after, options)
		}
		if err != nil {
			return err
		}
		return r.agent.run(self, op, out)
	})
}

//export coreNote
func coreNote(self *C.caller, handle C.uintptr_t, peer *C.char, note unsafe.Pointer, size C.size_t, out *C.uintptr_t) C.ncclResult_t {
	clearRequest(out)
	return with(self, &agents, handle, func(a *agent) error {
		if size > transfer.MaxNote || size > 0 && note == nil {
			return invalid("a note of %d bytes at %p; the limit is %d", uint64(size), note, transfer.MaxNote)
		}
		return a.run(self, transfer.Note(C.GoString(peer), unsafe.Slice((*byte)(note), size)), out)
	})
}

//export coreRenew
func coreRenew(self *C.caller, handle C.uintptr_t, grant *C.tuttiHandle_t, out *C.uintptr_t) C.ncclResult_t {
	clearRequest(out)
	return with(self, &agents, handle, func(a *agent) error {
		h, err := handleAt(grant)
		if err != nil {
			return err
		}
		return a.run(self, transfer.Renew(h), out)
	})
}

func transferOf(
	push bool, local *transfer.Region, remote *C.tuttiHandle_t, what *C.tuttiTransfer_t, options *C.tuttiTransferOptions_t,
) (op transfer.Op, err error) {
	h, err := handleAt(remote)
	switch {
	case err != nil:
		return op, err
	case what == nil || what.count > 0 && what.ranges == nil && (what.dstBlocks == nil || what.srcBlocks == nil):
		return op, invalid("the transfer, or one of its lists, is NULL")
	case what.count > transfer.MaxPieces || what.noteSize > transfer.MaxNote:
		return op, invalid("%d pieces and a note of %d bytes; the limits are %d and %d",
			uint64(what.count), uint64(what.noteSize), transfer.MaxPieces, transfer.MaxNote)
	case what.ranges != nil && options.heads != 0:
		return op, invalid("only blocks can be sliced by head")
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
			DstHead: int(options.dstHead), SrcHead: int(options.srcHead), Heads: int(options.heads),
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

// withConditions has a transfer wait for a request and for a CUDA event, each if there is one.
func withConditions(op transfer.Op, after C.uintptr_t, options *C.tuttiTransferOptions_t) (transfer.Op, error) {
	if after != 0 {
		r, err := requests.get(after)
		if err != nil {
			return op, err
		}
		op = op.After(r)
	}
	if options.event != nil {
		device, err := cuda.Open(int(options.device), cuda.RequireGPU)
		if err != nil {
			return op, err
		}
		op = op.After(cuda.Event{Device: device, Handle: uintptr(unsafe.Pointer(options.event))})
	}
	return op, nil
}
