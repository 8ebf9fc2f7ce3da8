package main

// #include "core.h"
import "C"

//export coreIdentity
func coreIdentity(self *C.caller, handle C.uintptr_t, identity *C.uint64_t) C.ncclResult_t {
	return with(self, &comms, handle, func(c *comm) error {
		if err := c.ready(self); err != nil {
			return err
		}
		*identity = C.uint64_t(c.inner.Hash())
		return nil
	})
}
