package main

// #include "core.h"
import "C"

import (
	"errors"
	"fmt"

	"github.com/tutti-ccl/tutti/transfer"
)

// grant is what a tuttiGrant_t stands for.
type grant struct {
	*transfer.Grant
	region *region
}

var grants = table[grant]{what: "grant"}

// granted checks a list of blocks, and has a grant made of it.
func granted(blocks *C.size_t, count C.size_t, grant func([]int) (*transfer.Grant, error)) (*transfer.Grant, error) {
	if count > maxCount || count > 0 && blocks == nil {
		return nil, invalid("%d blocks at %p", uint64(count), blocks)
	}
	g, err := grant(integers(blocks, int(count)))
	if errors.Is(err, transfer.ErrReadOnly) { // which is not a peer's refusal here
		return nil, invalid("%v", err)
	}
	return g, err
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
		}
		g, err := granted(blocks, count, func(blocks []int) (*transfer.Grant, error) { return r.Grant(transfer.Access(access), blocks) })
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

//export coreGrantNamed
func coreGrantNamed(
	self *C.caller, handle C.uintptr_t, name *C.char, access C.int, blocks *C.size_t, count C.size_t, lease C.int64_t,
) C.ncclResult_t {
	return with(self, &regions, handle, func(r *region) error {
		_, err := granted(blocks, count, func(blocks []int) (*transfer.Grant, error) {
			return r.GrantNamed(C.GoString(name), transfer.Access(access), blocks, duration(max(lease, -1)))
		})
		return err
	})
}

//export coreRenewNamed
func coreRenewNamed(self *C.caller, handle C.uintptr_t, name *C.char, lease C.int64_t) C.ncclResult_t {
	return with(self, &regions, handle, func(r *region) error {
		g := r.Named(C.GoString(name))
		if g == nil {
			return fmt.Errorf("%w: the region has no grant named %q", transfer.ErrRevoked, C.GoString(name))
		}
		return g.Renew(duration(max(lease, -1)))
	})
}

//export coreRevokeNamed
func coreRevokeNamed(self *C.caller, handle C.uintptr_t, name *C.char) C.ncclResult_t {
	return with(self, &regions, handle, func(r *region) error {
		if g := r.Named(C.GoString(name)); g != nil {
			g.Revoke()
		}
		return nil
	})
}
