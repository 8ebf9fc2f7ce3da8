package main

// #include "core.h"
import "C"

import (
	"unsafe"
)

// chosenBlocking returns whether a communicator is to block, and whether anyone
// has said. As in NCCL, NCCL_COMM_BLOCKING wins over the config.
func chosenBlocking(config *C.ncclConfig_t) (blocking, chosen bool, err error) {
	blocking, chosen, err = configuredBlocking(config)
	forced := ncclNumber("NCCL_COMM_BLOCKING", -1)
	if err != nil || forced != 0 && forced != 1 {
		return blocking, chosen, err
	}
	return forced == 1, true, nil
}

// configuredBlocking reads the one field of a config that has a meaning here. It lies where it has in every version.
func configuredBlocking(config *C.ncclConfig_t) (blocking, chosen bool, err error) {
	switch {
	case config == nil:
		return false, false, nil
	case config.size < C.size_t(unsafe.Offsetof(config.cgaClusterSize)) || config.magic != C.NCCL_API_MAGIC:
		return false, false, invalid("the config was not made by NCCL_CONFIG_INITIALIZER")
	case config.blocking == C.NCCL_CONFIG_UNDEF_INT:
		return false, false, nil
	case config.blocking != 0 && config.blocking != 1:
		return false, false, invalid("the config's blocking is %d", config.blocking)
	}
	return config.blocking == 1, true, nil
}

// settleBlocking returns whether the new communicator blocks, and sets
// whether the call that makes it waits. The rules are NCCL's.
func (n *creation) settleBlocking() (blocking bool, err error) {
	blocking, chosen, err := chosenBlocking(n.config)
	if !chosen {
		inherits := n.parent != nil && n.config == nil
		blocking = !inherits || n.parent.blocking
	}
	switch {
	case n.parent != nil && n.occupies && n.ordered: // a Split or Shrink is a call on its parent
		n.waits = n.parent.blocking || chosen && blocking
	case n.pending != nil && n.config == nil: // the callers of ncclCommInitRank do not expect ncclInProgress
		n.waits = true
	default:
		n.waits = blocking
	}
	return blocking, err
}
