package main

// #include "core.h"
import "C"

import (
	"context"
	"encoding/json"
	"errors"
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/elastic"
	"github.com/tutti-ccl/tutti/internal/communicator"
)

// elasticMember runs package elastic's loop in the background, and hands each of its callbacks to the program as a task.
// So a binding needs no callbacks of its own, and can stop waiting.
type elasticMember struct {
	location
	lifetime context.Context
	leave    context.CancelFunc
	work     context.Context // ends with lifetime, or earlier if the program suspends; after that its only task is to save
	stop     context.CancelCauseFunc
	tasks    chan C.tuttiTask_t
	answers  chan answer
	ended    *request

	// These belong to the loop's goroutine.
	group   *elastic.Group
	current *communicator.Communicator // the group's communicator in the last step
	handle  C.uintptr_t                // the program's handle for that

	pendingTask atomic.Int64 // the kind of task that the program has taken and not finished, or 0; its calls write it
}

// answer is what the program gives back for a task.
type answer struct {
	state []byte
	err   error
	leave func(*elastic.Group) error // in place of the next step
}

var errLeft = misused("this member has left its group")

var members = table[elasticMember]{what: "group"}

//export coreOpenElastic
func coreOpenElastic(self *C.caller, out *C.uintptr_t, name *C.char, minSize, maxSize C.int) C.ncclResult_t {
	return produce(self, out, func() error {
		at, options, err := newRankOptions(deviceOf(self))
		if err != nil {
			return err
		}
		m := &elasticMember{location: at, tasks: make(chan C.tuttiTask_t), answers: make(chan answer, 1)}
		m.lifetime, m.leave = context.WithCancel(context.Background())
		m.work, m.stop = context.WithCancelCause(m.lifetime)
		config := elastic.Config{State: m, MinSize: int(minSize), MaxSize: int(maxSize), Name: C.GoString(name), OnChange: m.report}
		m.ended = inBackground(func() error { return m.run(config, options) }, m.leave)
		*out = members.add(m)
		return nil
	})
}

// run is the loop.
func (m *elasticMember) run(config elastic.Config, options []tutti.Option) (err error) {
	m.group, err = elastic.Open(m.work, config, options...)
	if err != nil {
		return err
	}
	defer m.dropHandle()
	defer m.group.Close()
	for {
		a := m.ask(C.tuttiBetweenSteps, nil)
		switch {
		case a.leave != nil:
			return a.leave(m.group)
		case errors.Is(a.err, context.Canceled):
			return m.group.Close()
		case a.err != nil: // the program has failed or suspended, which must not mark the job as over
			return errors.Join(a.err, m.group.Suspend())
		}
		if err := m.group.Step(m.work, m.compute, func() error { return m.ask(C.tuttiApply, nil).err }); err != nil {
			return err
		}
	}
}

// ask has the program do a task.
func (m *elasticMember) ask(kind C.tuttiTaskKind_t, data []byte) answer {
	wanted := m.work
	if kind == C.tuttiSave {
		wanted = m.lifetime
	}
	if wanted.Err() != nil {
		return answer{err: context.Cause(wanted)}
	}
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
		*(*C.uintptr_t)(unsafe.Pointer(&task.comm)) = m.handle
	}
	select {
	case m.tasks <- task:
		select {
		case a := <-m.answers:
			return a
		case <-wanted.Done():
		}
	case <-wanted.Done():
	}
	select {
	case a := <-m.answers: // given just before the group was closed
		return a
	default:
		return answer{err: context.Cause(wanted)}
	}
}

// compute has the program do a step, with a handle that lasts for as long as the group keeps the communicator.
func (m *elasticMember) compute(_ context.Context, current *tutti.Comm) error {
	next := (*communicator.Communicator)(current)
	if next != m.current {
		m.dropHandle()
		c := &comm{location: m.location, blocking: true, elastic: true, runtime: next, created: make(chan struct{})}
		close(c.created)
		m.current = next
		m.handle = comms.add(c)
	}
	return m.ask(C.tuttiCompute, nil).err
}

func (m *elasticMember) dropHandle() {
	if c, err := comms.get(m.handle); err == nil {
		c.forget(m.handle)
	}
}

func (m *elasticMember) MarshalBinary() ([]byte, error) {
	a := m.ask(C.tuttiSave, nil)
	return a.state, a.err
}

func (m *elasticMember) UnmarshalBinary(state []byte) error { return m.ask(C.tuttiLoad, state).err }

func (m *elasticMember) report(change elastic.Change) {
	names := func(members []elastic.Member) []string {
		list := []string{}
		for _, each := range members {
			list = append(list, each.Name)
		}
		return list
	}
	text, _ := json.Marshal(map[string]any{
		"steps": change.Steps, "members": names(change.Members),
		"joined": names(change.Joined), "left": names(change.Left), "took": change.Took.Seconds(),
	})
	m.ask(C.tuttiChanged, text)
}

//export coreNextTask
func coreNextTask(self *C.caller, handle C.uintptr_t, into *C.tuttiTask_t, milliseconds C.int64_t) C.ncclResult_t {
	return with(self, &members, handle, func(m *elasticMember) error {
		if into == nil {
			return errNullOutput
		}
		if m.pendingTask.Load() != 0 {
			return misused("the last task has not been finished")
		}
		ctx, cancel := waitContext(milliseconds)
		defer cancel()
		select {
		case *into = <-m.tasks:
			m.pendingTask.Store(int64(into.kind))
			return nil
		case <-m.ended.done:
			if err := m.ended.result(); err != nil {
				return err
			}
			return errLeft
		case <-ctx.Done():
			return errInProgress
		}
	})
}

//export coreFinishTask
func coreFinishTask(self *C.caller, handle C.uintptr_t, failure *C.char, state unsafe.Pointer, size C.size_t) C.ncclResult_t {
	return with(self, &members, handle, func(m *elasticMember) error {
		if size > maxCount || size > 0 && state == nil {
			return invalid("a state of %d bytes at %p", uint64(size), state)
		}
		if m.pendingTask.Swap(0) == 0 {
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
	return with(self, &members, handle, func(m *elasticMember) error {
		if !m.pendingTask.CompareAndSwap(C.tuttiBetweenSteps, 0) {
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

//export coreSuspendElastic
func coreSuspendElastic(self *C.caller, handle C.uintptr_t) C.ncclResult_t {
	return with(self, &members, handle, func(m *elasticMember) error {
		m.stop(errLeft)
		if m.pendingTask.Swap(0) == C.tuttiSave { // the loop has stopped waiting for any other kind
			m.answers <- answer{err: errLeft}
		}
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
			settleGPUs()
		}
		return err
	})
}
