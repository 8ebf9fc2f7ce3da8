package main

/*
#include "core.h"

static inline void call_back(notification n) { n.deliver(n.ended, n.argument); }
*/
import "C"

import (
	"math"
	"runtime/debug"
)

// Each callback that blocks takes a thread, and Go's runtime would end the process at 10,000 threads.
func init() { debug.SetMaxThreads(math.MaxInt32) }

// coreNotify gives each callback a goroutine of its own, so that one which blocks holds up no other.
//
//export coreNotify
func coreNotify(self *C.caller, handle C.uintptr_t, given *C.notification) C.ncclResult_t {
	return with(self, &requests, handle, func(r *request) error {
		if given.ended == nil {
			return invalid("the function to call is NULL")
		}
		n := *given
		go func() {
			<-r.done
			C.call_back(n)
		}()
		return nil
	})
}
