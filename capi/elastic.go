package main

// #include "core.h"
import "C"

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/elastic"
)

// member runs package elastic's loop in the background, and hands each of its callbacks to the program as a task.
// So a binding needs no callbacks of its own, and can stop waiting.
type member struct {
	place
	life    context.Context
	leave   context.CancelFunc
	tasks   chan C.tuttiTask_t
	answers chan answer
	ended   *request

	// These belong to the loop.
	group *elastic.Group
	lent  *tutti.Comm
	loan  C.uintptr_t // its handle

	owed atomic.Int64 // the kind of task that the program has, or 0
}

type answer struct {
	state []byte
	err   error
	leave func(*elastic.Group) error // in place of the next step
}

var members = table[member]{what: "group"}

//export coreOpenElastic
func coreOpenElastic(self *C.caller, out *C.uintptr_t, name *C.char, minSize, maxSize C.int) C.ncclResult_t {
	return produce(self, out, func() error {
		at, options, err := setting(deviceOf(self))
		if err != nil {
			return err
		}
		m := &member{place: at, tasks: make(chan C.tuttiTask_t), answers: make(chan answer, 1)}
		m.life, m.leave = context.WithCancel(context.Background())
		config := elastic.Config{State: m, MinSize: int(minSize), MaxSize: int(maxSize), Name: C.GoString(name), OnChange: m.report}
		m.ended = inBackground(func() error { return m.run(config, options) }, m.leave)
		*out = members.add(m)
		return nil
	})
}

func (m *member) run(config elastic.Config, options []tutti.Option) (err error) {
	if m.group, err = elastic.Open(m.life, config, options...); err != nil {
		return err
	}
	defer func() { _, _ = comms.take(m.loan) }()
	defer m.group.Close()
	for {
		a := m.ask(C.tuttiBetweenSteps, nil)
		ctx := m.life
		switch {
		case a.leave != nil:
			return a.leave(m.group)
		case errors.Is(a.err, context.Canceled):
			return m.group.Close()
		case a.err != nil: // the program has failed, which must not mark the job as over
			ctx = endedContext()
		}
		if err := m.group.Step(ctx, m.compute, func() error { return m.ask(C.tuttiApply, nil).err }); err != nil {
			return cmp.Or(a.err, err)
		}
	}
}

func endedContext() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

// ask has the program do a task.
func (m *member) ask(kind C.tuttiTaskKind_t, data []byte) answer {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	task := C.tuttiTask_t{kind: kind, size: C.size_t(len(data))}
	if len(data) > 0 {
		pinner.Pin(&data[0])
		task.data = unsafe.Pointer(&data[0])
	}
	if m.group != nil {
		task.steps = C.uint64_t(m.group.Steps())
	}
	if kind == C.tuttiCompute {
		*(*C.uintptr_t)(unsafe.Pointer(&task.comm)) = m.loan
	}
	select {
	case m.tasks <- task:
		select {
		case a := <-m.answers:
			return a
		case <-m.life.Done():
		}
	case <-m.life.Done():
	}
	select {
	case a := <-m.answers: // given just before the group was closed
		return a
	default:
		return answer{err: m.life.Err()}
	}
}

func (m *member) compute(_ context.Context, inner *tutti.Comm) error {
	if inner != m.lent {
		_, _ = comms.take(m.loan)
		c := &comm{place: m.place, blocking: true, lent: true, inner: inner, made: make(chan struct{})}
		close(c.made)
		m.lent, m.loan = inner, comms.add(c)
	}
	return m.ask(C.tuttiCompute, nil).err
}

func (m *member) MarshalBinary() ([]byte, error) {
	a := m.ask(C.tuttiSave, nil)
	return a.state, a.err
}

func (m *member) UnmarshalBinary(state []byte) error { return m.ask(C.tuttiLoad, state).err }

func (m *member) report(change elastic.Change) {
	names := func(members []elastic.Member) []string {
		list := []string{}
		for _, each := range members {
			list = append(list, each.Name)
		}
		return list
	}
	text, _ := json.Marshal(map[string]any{
		"steps": change.Steps, "members": names(change.Members), "joined": names(change.Joined), "left": names(change.Left), "took": change.Took.Seconds(),
	})
	m.ask(C.tuttiChanged, text)
}

//export coreNextTask
func coreNextTask(self *C.caller, handle C.uintptr_t, into *C.tuttiTask_t, milliseconds C.int64_t) C.ncclResult_t {
	var left error
	result := with(self, &members, handle, func(m *member) error {
		if into == nil {
			return errNullOutput
		}
		if m.owed.Load() != 0 {
			return misused("the last task has not been finished")
		}
		ctx, cancel := waiting(milliseconds)
		defer cancel()
		select {
		case *into = <-m.tasks:
			m.owed.Store(int64(into.kind))
			return nil
		case <-m.ended.done:
			left = m.ended.result()
			if left != nil {
				return left
			}
			return misused("this member has left its group")
		case <-ctx.Done():
			return errInProgress
		}
	})
	if errors.Is(left, elastic.ErrJobOver) {
		self.reason = C.tuttiJobOver
	} else if errors.Is(left, elastic.ErrSuperseded) {
		self.reason = C.tuttiSuperseded
	}
	return result
}

//export coreFinishTask
func coreFinishTask(self *C.caller, handle C.uintptr_t, failure *C.char, state unsafe.Pointer, size C.size_t) C.ncclResult_t {
	return with(self, &members, handle, func(m *member) error {
		if size > maxCount || size > 0 && state == nil {
			return invalid("a state of %d bytes at %p", uint64(size), state)
		}
		if m.owed.Swap(0) == 0 {
			return misused("there is no task to finish")
		}
		a := answer{state: unsafe.Slice((*byte)(state), size)}
		if failure != nil {
			a.err = misused(C.GoString(failure))
		}
		m.answers <- a
		return nil
	})
}

//export coreLeaveElastic
func coreLeaveElastic(self *C.caller, handle C.uintptr_t, jobIsOver C.int) C.ncclResult_t {
	return with(self, &members, handle, func(m *member) error {
		if !m.owed.CompareAndSwap(C.tuttiBetweenSteps, 0) {
			return misused("a member can leave only while its task is tuttiBetweenSteps")
		}
		a := answer{leave: (*elastic.Group).Close}
		if jobIsOver != 0 {
			a.leave = (*elastic.Group).Finish
		}
		m.answers <- a
		return nil
	})
}

//export coreCloseElastic
func coreCloseElastic(self *C.caller, handle C.uintptr_t) C.ncclResult_t {
	return serve(self, func() error {
		m, err := members.take(handle)
		if err == nil {
			m.leave()
			<-m.ended.done
		}
		return err
	})
}
