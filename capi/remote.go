package main

// #include "core.h"
import "C"

import (
	"bytes"
	"cmp"
	"unsafe"

	"github.com/tutti-ccl/tutti/transfer"
)

// This file converts the handles of peers' regions, and their layouts.

// textIn returns the string in an array, which may lack its NUL.
func textIn(array []C.char) []byte {
	text, _, _ := bytes.Cut(unsafe.Slice((*byte)(unsafe.Pointer(&array[0])), len(array)), []byte{0})
	return text
}

func putHandle(into *C.tuttiHandle_t, h transfer.Handle) {
	text, _ := h.MarshalText()
	putString(&into.text[0], len(into.text), string(text))
}

func handleAt(from *C.tuttiHandle_t) (h transfer.Handle, err error) {
	if from == nil {
		return h, invalid("the handle is NULL")
	}
	return h, h.UnmarshalText(textIn(from.text[:]))
}

func layoutAt(from *C.tuttiCacheLayout_t) transfer.Layout {
	l := &from.layout
	return transfer.Layout{
		Layers: int(l.layers), Blocks: int(l.blocks), BlockSize: int(l.blockSize),
		LayerStride: int(l.layerStride), BlockStride: int(l.blockStride),
		Heads: int(from.heads), Rows: int(from.rows), Type: string(textIn(from._type[:])),
	}
}

func layoutForC(l transfer.Layout) (out C.tuttiCacheLayout_t) {
	out.layout = C.tuttiLayout_t{
		C.size_t(l.Layers), C.size_t(l.Blocks), C.size_t(l.BlockSize), C.size_t(l.LayerStride), C.size_t(l.BlockStride),
	}
	out.heads, out.rows = C.size_t(l.Heads), C.size_t(l.Rows)
	putString(&out._type[0], len(out._type), l.Type)
	return out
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
			*layout = layoutForC(h.Layout()).layout
		}
		return nil
	})
}

//export coreHandleLayout
func coreHandleLayout(self *C.caller, from *C.tuttiHandle_t, into *C.tuttiCacheLayout_t) C.ncclResult_t {
	return serve(self, func() error {
		h, err := handleAt(from)
		if err != nil || into == nil {
			return cmp.Or(err, errNullOutput)
		}
		*into = layoutForC(h.Layout())
		return nil
	})
}

//export coreHandleNamed
func coreHandleNamed(self *C.caller, into, from *C.tuttiHandle_t, name *C.char) C.ncclResult_t {
	return serve(self, func() error {
		h, err := handleAt(from)
		if err != nil || into == nil {
			return cmp.Or(err, errNullOutput)
		}
		putHandle(into, h.Named(C.GoString(name)))
		return nil
	})
}
