package main

// #include "core.h"
import "C"

import (
	"sync"
	"sync/atomic"
)

// table holds what C has handles for. No handle is given twice, so one that has been destroyed is an error and no more.
type table[T any] struct {
	what   string                       // the name of an item, for errors
	items  sync.Map                     // maps a handle to its *entry[T]
	recent [64]atomic.Pointer[entry[T]] // a cache that spares most calls the map
}

type entry[T any] struct {
	handle C.uintptr_t
	item   *T
}

var lastHandle atomic.Uint64

// spacing makes a handle look like an address, in case the program keeps flags in its low bits.
const spacing = 16

func (t *table[T]) slot(handle C.uintptr_t) *atomic.Pointer[entry[T]] {
	return &t.recent[handle/spacing%C.uintptr_t(len(t.recent))]
}

func (t *table[T]) add(item *T) C.uintptr_t {
	e := &entry[T]{C.uintptr_t(1<<40 + spacing*lastHandle.Add(1)), item}
	t.slot(e.handle).Store(e)
	t.items.Store(e.handle, e)
	return e.handle
}

func (t *table[T]) get(handle C.uintptr_t) (*T, error) {
	if e := t.slot(handle).Load(); e != nil && e.handle == handle {
		return e.item, nil
	}
	if e, known := t.items.Load(handle); known {
		return e.(*entry[T]).item, nil
	}
	return nil, t.missing(handle)
}

func (t *table[T]) take(handle C.uintptr_t) (*T, error) {
	found, known := t.items.LoadAndDelete(handle)
	if !known {
		return nil, t.missing(handle)
	}
	e := found.(*entry[T])
	t.slot(handle).CompareAndSwap(e, nil)
	return e.item, nil
}

func (t *table[T]) missing(handle C.uintptr_t) error {
	if handle == 0 {
		return invalid("the %s is NULL", t.what)
	}
	return invalid("the %s has been destroyed, or never was one", t.what)
}

func (t *table[T]) all(yield func(C.uintptr_t, *T) bool) {
	t.items.Range(func(_, e any) bool { return yield(e.(*entry[T]).handle, e.(*entry[T]).item) })
}

// dropAll forgets the items that belonged to something that is gone.
func (t *table[T]) dropAll(belongs func(*T) bool) {
	for handle, item := range t.all {
		if belongs(item) {
			_, _ = t.take(handle)
		}
	}
}

// with runs a call from C on what a handle stands for.
func with[T any](self *C.caller, t *table[T], handle C.uintptr_t, call func(*T) error) C.ncclResult_t {
	return serve(self, func() error {
		item, err := t.get(handle)
		if err != nil {
			return err
		}
		return call(item)
	})
}

// produce runs a call from C that makes a handle, which is NULL unless it succeeds or is in progress.
func produce(self *C.caller, out *C.uintptr_t, call func() error) C.ncclResult_t {
	return serve(self, func() error {
		if out == nil {
			return errNullOutput
		}
		*out = 0
		return call()
	})
}
