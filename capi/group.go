package main

// #include "core.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
)

// group is the calls of one thread since its outermost ncclGroupStart. They
// have been checked, and have no effect until the group ends.
type group struct {
	steps []step
	ends  []deferredEnd

	spare []*batch // those of an earlier group that were only launched, and so can be used again
}

// spareGroups spares a program that launches small collectives in groups the allocations, which would show in its time.
var spareGroups = sync.Pool{New: func() any { return new(group) }}

// recycle takes back a group that has ended.
func (g *group) recycle() {
	for _, s := range g.steps {
		if b := s.batch; b != nil && b.launched {
			clear(b.ops)
			*b = batch{ops: b.ops[:0]}
			g.spare = append(g.spare, b)
		}
	}
	clear(g.steps)
	g.steps, g.ends = g.steps[:0], nil
	spareGroups.Put(g)
}

// newBatch adds a batch on a communicator, with some operations.
func (g *group) newBatch(c *comm, ops []ncclOp) *batch {
	var b *batch
	if n := len(g.spare); n > 0 {
		b, g.spare = g.spare[n-1], g.spare[:n-1]
	} else {
		b = new(batch)
	}
	b.comm, b.ops = c, append(b.ops, ops...)
	g.steps = append(g.steps, step{batch: b})
	return b
}

// step is either a batch or a creation. Steps begin in order, and none waits for a peer before the next begins.
type step struct {
	batch    *batch
	creation *creation
}

// comm returns the communicator among whose calls the step has its place, or nil.
func (s step) comm() *comm {
	if s.batch != nil {
		return s.batch.comm
	}
	return s.creation.parent
}

// deferredEnd is a Finalize or Destroy that must come after the group's other calls.
type deferredEnd struct {
	comm *comm
	run  func(*C.caller) error
}

var groups = table[group]{what: "group"}

func groupOf(self *C.caller) *group {
	if self.group == 0 {
		self.group = groups.add(spareGroups.Get().(*group))
	}
	g, _ := groups.get(self.group) // only this thread takes it
	return g
}

// takeGroup leaves the thread with no group, and returns the one that it had.
func takeGroup(self *C.caller) *group {
	g := groupOf(self)
	_, _ = groups.take(self.group)
	self.group = 0
	return g
}

// batchOn returns the last batch on a communicator, or nil, and whether a child has been made of the communicator since.
func (g *group) batchOn(c *comm) (b *batch, closed bool) {
	for _, s := range slices.Backward(g.steps) {
		if s.batch != nil && s.batch.comm == c {
			return s.batch, closed
		}
		closed = closed || s.creation != nil && s.creation.parent == c
	}
	return nil, closed
}

// isEnding reports whether the group is to finalize or destroy a communicator.
func (g *group) isEnding(c *comm) bool {
	return slices.ContainsFunc(g.ends, func(e deferredEnd) bool { return e.comm == c })
}

func (g *group) add(c *comm, o *ncclOp) error {
	if g.isEnding(c) {
		return errFinalized
	}
	err := c.runtime.Check(o.alone())
	if err != nil {
		return err
	}
	b, closed := g.batchOn(c)
	if b != nil && b.clashes(o) {
		return invalid("one group cannot have both host and device buffers on a communicator")
	}
	if b == nil || closed {
		b = g.newBatch(c, b.takeMessages())
	}
	b.ops = append(b.ops, *o)
	return nil
}

// start begins the steps. Only the last may leave an error to the caller and
// hold no stream, since a later step would use what it left.
func (g *group) start(self *C.caller, inBackground bool) (submissions []*submission, creations []*creation) {
	steps := g.inStartingOrder()
	for i, s := range steps {
		switch {
		case s.creation != nil:
			s.creation.start()
			creations = append(creations, s.creation)
		case len(s.batch.ops) == 0, !inBackground && s.batch.launch(self):
		default:
			submissions = append(submissions, s.batch.start(self, !inBackground && i == len(steps)-1, inBackground))
		}
	}
	return submissions, creations
}

// inStartingOrder sets the fences of pinned buffers, before the group adds to any stream. A batch that has some waits for
// its streams when it starts, so it goes after all else, and with it the later steps of its communicator.
func (g *group) inStartingOrder() []step {
	if !slices.ContainsFunc(g.steps, func(s step) bool { return s.batch != nil && s.batch.hasPinned() }) {
		return g.steps
	}
	var early, late []step
	var waiting []*comm
	for _, s := range g.steps {
		if s.batch != nil && s.batch.hasPinned() {
			s.batch.fence()
			waiting = append(waiting, s.batch.comm)
		}
		if slices.Contains(waiting, s.comm()) {
			late = append(late, s)
		} else {
			early = append(early, s)
		}
	}
	return append(early, late...)
}

// end runs the group. Any failure counts for more than a call that is still in progress.
func (g *group) end(self *C.caller) (err error) {
	submissions, creations := g.start(self, false)
	for _, s := range submissions {
		err = cmp.Or(err, s.result())
	}
	for _, s := range g.steps { // a batch that has only been launched has no submission
		if s.batch != nil && s.batch.launched {
			err = cmp.Or(err, s.batch.comm.explain(s.batch.comm.runtime.Err()))
		}
	}
	var pending error
	for _, n := range creations {
		if n.waits {
			err = cmp.Or(err, n.finish())
		} else {
			pending = errInProgress
		}
	}
	failed, finalizing := g.runEnds(self)
	return cmp.Or(err, failed, pending, finalizing)
}

// endInBackground runs the group as a request.
func (g *group) endInBackground(self *C.caller) *request {
	submissions, creations := g.start(self, true)
	thread := *self // the thread may have exited before the request ends
	wait := func() (err error) {
		for _, s := range submissions {
			err = cmp.Or(err, s.Wait(context.Background()))
		}
		for _, n := range creations {
			err = cmp.Or(err, n.comm.await())
		}
		failed, _ := g.runEnds(&thread)
		return cmp.Or(err, failed)
	}
	cancel := func() {
		for _, s := range submissions {
			s.cancel()
		}
		for _, n := range creations {
			n.comm.cancelCreation()
		}
	}
	return inBackground(wait, cancel)
}

// runEnds returns the first failure, and errInProgress if a communicator that does not block is being finalized.
func (g *group) runEnds(self *C.caller) (failed, pending error) {
	for _, e := range g.ends {
		err := e.run(self)
		if errors.Is(err, errInProgress) {
			pending = err
		} else {
			failed = cmp.Or(failed, err)
		}
	}
	return failed, pending
}

// drop ends a group in which a call was refused. Communicators are still finalized and destroyed, so that none is leaked.
func (g *group) drop(self *C.caller) {
	for _, s := range g.steps {
		if s.creation != nil {
			s.creation.drop()
		}
	}
	_, _ = g.runEnds(self) // the refused call's error is the group's
}

// uses reports whether the group has an operation on a communicator, makes it, or makes a child of it.
func (g *group) uses(c *comm) bool {
	return slices.ContainsFunc(g.steps, func(s step) bool {
		return s.comm() == c || s.creation != nil && s.creation.comm == c
	})
}

// afterGroup finalizes or destroys a communicator, by calling end. If the thread's
// open group uses the communicator, that waits for the group's end.
func (c *comm) afterGroup(self *C.caller, end func(*C.caller) error) error {
	if self.group == 0 || !groupOf(self).uses(c) {
		return end(self)
	}
	g := groupOf(self)
	g.ends = append(g.ends, deferredEnd{c, end})
	return nil
}

//export coreEndGroup
func coreEndGroup(self *C.caller, out *C.uintptr_t) C.ncclResult_t {
	return serve(self, func() error {
		g := takeGroup(self)
		if out == nil {
			defer g.recycle()
			return g.end(self)
		}
		*out = requests.add(g.endInBackground(self))
		return nil
	})
}

//export coreDropGroup
func coreDropGroup(self *C.caller, _ C.int) C.ncclResult_t {
	return serve(self, func() error {
		takeGroup(self).drop(self)
		return nil
	})
}
