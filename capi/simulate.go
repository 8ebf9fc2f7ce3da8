package main

// #include "core.h"
import "C"

import (
	"slices"
	"time"
)

// coreSimulateGroup estimates a group's operations in place of running them. As in NCCL, its other calls
// do take place, and microseconds is left alone if there are no operations. It may be NULL.
//
//export coreSimulateGroup
func coreSimulateGroup(self *C.caller, microseconds *C.float) C.ncclResult_t {
	return serve(self, func() error {
		g := takeGroup(self)
		longest, hasOperations, err := g.estimate()
		if err != nil {
			g.drop(self)
			return err
		}
		if hasOperations && microseconds != nil {
			*microseconds = C.float(float64(longest) / float64(time.Microsecond))
		}
		g.steps = slices.DeleteFunc(g.steps, func(s step) bool { return s.batch != nil })
		return g.end(self)
	})
}

// estimate takes the operations of one communicator to run in turn, and different communicators to run side by side.
func (g *group) estimate() (longest time.Duration, hasOperations bool, err error) {
	totals := make(map[*comm]time.Duration)
	for _, s := range g.steps {
		if s.batch == nil {
			continue
		}
		c := s.batch.comm
		for _, o := range s.batch.ops {
			took, err := c.runtime.Estimate(&o.op)
			if err != nil {
				return 0, false, err
			}
			totals[c] += took
			longest = max(longest, totals[c])
		}
	}
	return longest, len(totals) > 0, nil
}
