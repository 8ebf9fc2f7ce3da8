package main

// #include "core.h"
import "C"

import "github.com/tutti-ccl/tutti/internal/operation"

// request is what a tuttiRequest_t stands for.
type request struct {
	done       <-chan struct{}
	result     func() error // once it is done
	cancel     func()
	submission *submission // nil unless tuttiStart, tuttiEnqueue or tuttiRecvAny made the request
}

var requests = table[request]{what: "request"}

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

//export coreCancel
func coreCancel(self *C.caller, handle C.uintptr_t) C.ncclResult_t {
	return with(self, &requests, handle, func(r *request) error {
		r.cancel()
		return nil
	})
}
