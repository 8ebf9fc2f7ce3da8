package main

// #include "core.h"
import "C"

import (
	"context"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/operation"
)

// request is what a tuttiRequest_t stands for.
type request struct {
	done       <-chan struct{}
	result     func() error // once it is done
	cancel     func()
	submission *submission // nil unless tuttiStart, tuttiEnqueue or tuttiRecvAny made the request
}

var requests = table[request]{what: "request"}

// Wait makes a request a condition for a transfer.
func (r *request) Wait(ctx context.Context) error {
	select {
	case <-r.done:
		return r.result()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// inBackground returns the request that is done when wait has returned.
func inBackground(wait func() error, cancel func()) *request {
	done := make(chan struct{})
	var err error
	go func() {
		defer close(done)
		err = guarded(wait)
	}()
	return &request{done: done, result: func() error { return err }, cancel: cancel}
}

//export coreWait
func coreWait(self *C.caller, handle C.uintptr_t, milliseconds C.int64_t) C.ncclResult_t {
	return with(self, &requests, handle, func(r *request) error {
		if !operation.Ended(r.done) && milliseconds != 0 {
			ctx, cancel := waitContext(milliseconds)
			defer cancel()
			select {
			case <-r.done:
			case <-ctx.Done():
			}
		}
		if !operation.Ended(r.done) {
			return errInProgress
		}
		err := r.result()
		_, _ = requests.take(handle)
		return err
	})
}

//export coreTestAll
func coreTestAll(self *C.caller, handles *C.uintptr_t, count C.size_t, ended *C.int) C.ncclResult_t {
	return serve(self, func() error {
		if count > maxCount || count > 0 && (handles == nil || ended == nil) {
			return invalid("%d requests at %p, and their flags at %p", uint64(count), handles, ended)
		}
		flags := unsafe.Slice(ended, count)
		for i, handle := range unsafe.Slice(handles, count) {
			flags[i] = 0
			if r, err := requests.get(handle); err != nil || operation.Ended(r.done) {
				flags[i] = 1
			}
		}
		return nil
	})
}

//export coreCancel
func coreCancel(self *C.caller, handle C.uintptr_t) C.ncclResult_t {
	return with(self, &requests, handle, func(r *request) error {
		r.cancel()
		return nil
	})
}
