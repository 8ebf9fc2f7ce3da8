package main

// #include "core.h"
import "C"

import (
	"cmp"
	"context"
	"slices"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/call"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// group is the calls of one thread since its outermost ncclGroupStart.
type group struct {
	batches []*batch
	created []*comm // these have begun already
}

// batch is a group's operations on one communicator.
type batch struct {
	comm   *comm
	orders []order
}

// flight is a batch that has been started.
type flight struct {
	*tutti.Request
	cancel   context.CancelFunc
	onDevice bool
}

var groups = table[group]{what: "group"}

func groupOf(self *C.caller) *group {
	if self.group == 0 {
		self.group = groups.add(new(group))
	}
	g, _ := groups.get(self.group) // only this thread takes it
	return g
}

func (g *group) add(c *comm, o *order) error {
	if err := c.inner.Check(o.op); err != nil { // here, where it has no effect on the rest
		return err
	}
	i := slices.IndexFunc(g.batches, func(b *batch) bool { return b.comm == c })
	if i < 0 {
		i, g.batches = len(g.batches), append(g.batches, &batch{comm: c})
	}
	g.batches[i].orders = append(g.batches[i].orders, *o)
	return nil
}

func (b *batch) start(self *C.caller) *flight {
	ctx, cancel := cancellable(self)
	f := &flight{cancel: cancel}
	var ops []tutti.Op
	var streams []gpu.Stream
	var factors []gpu.Pointer
	for _, o := range b.orders {
		if ops, factors = append(ops, o.op), append(factors, o.factorAt); o.onDevice && !slices.Contains(streams, o.stream) {
			streams = append(streams, o.stream)
		}
	}
	if f.onDevice = streams != nil; f.onDevice {
		ctx = gpu.OnStream(ctx, &gpu.Queueing{Stream: streams[0], Others: streams[1:], Factors: factors})
	}
	f.Request = b.comm.inner.Start(call.In(ctx, call.Manner{Overlap: true}), ops...)
	b.comm.remember(f)
	return f
}

func (g *group) start(self *C.caller) (flights []*flight) {
	for _, b := range g.batches {
		flights = append(flights, b.start(self))
	}
	return flights
}

// end waits for what is on the host. Of what is on a stream, it returns only what has gone wrong already.
func (g *group) end(self *C.caller) (err error) {
	for i, f := range g.start(self) {
		if c := g.batches[i].comm; !f.onDevice || call.Ended(f.Done()) {
			err = cmp.Or(err, c.explain(f.Wait(context.Background())))
		} else {
			err = cmp.Or(err, c.explain(c.inner.Err()))
		}
	}
	var pending error
	for _, c := range g.created {
		if c.blocking {
			err = cmp.Or(err, c.await())
		} else {
			pending = errInProgress
		}
	}
	return cmp.Or(err, pending)
}

//export coreEndGroup
func coreEndGroup(self *C.caller, out *C.uintptr_t) C.ncclResult_t {
	return serve(self, func() error {
		g := groupOf(self)
		_, _ = groups.take(self.group)
		if self.group = 0; out == nil {
			return g.end(self)
		}
		flights := g.start(self)
		*out = requests.add(inBackground(func() (err error) {
			for _, f := range flights {
				err = cmp.Or(err, f.Wait(context.Background()))
			}
			for _, c := range g.created {
				err = cmp.Or(err, c.await())
			}
			return err
		}, func() {
			for _, f := range flights {
				f.cancel()
			}
			for _, c := range g.created {
				c.giveUp()
			}
		}))
		return nil
	})
}
