package main

// #include "core.h"
import "C"

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"math"
	"runtime"
	"sync/atomic"
	"time"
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
	work     context.Context // ends with lifetime, or earlier if the program suspends; after that its only tasks are to save and send the state
	stop     context.CancelCauseFunc
	tasks    chan C.tuttiTask_t
	answers  chan answer
	ended    *request

	// These belong to the loop's goroutine.
	group   *elastic.Group
	current *communicator.Communicator // the group's communicator in the last step
	handle  C.uintptr_t                // the program's handle for that

	opened      atomic.Pointer[elastic.Group] // is group, for the program's calls
	pendingTask atomic.Int64                  // the kind of task that the program has taken and not finished, or 0; its calls write it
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
func coreOpenElastic(self *C.caller, out *C.uintptr_t, name *C.char, minSize, maxSize, streamsState C.int) C.ncclResult_t {
	return produce(self, out, func() error {
		at, options, err := newRankOptions(deviceOf(self))
		if err != nil {
			return err
		}
		m := &elasticMember{location: at, tasks: make(chan C.tuttiTask_t), answers: make(chan answer, 1)}
		m.lifetime, m.leave = context.WithCancel(context.Background())
		m.work, m.stop = context.WithCancelCause(m.lifetime)
		config := elastic.Config{State: m, MinSize: int(minSize), MaxSize: int(maxSize), Name: C.GoString(name), OnChange: m.report}
		if streamsState != 0 {
			config.State = streamingMember{m}
		}
		m.ended = inBackground(func() error { return m.run(config, options) }, m.leave)
		*out = members.add(m)
		return nil
	})
}

// run is the loop.
func (m *elasticMember) run(config elastic.Config, options []tutti.Option) (err error) {
	defer m.dropHandle()
	m.group, err = elastic.Open(m.work, config, options...)
	if err != nil {
		return err
	}
	defer m.group.Close()
	m.opened.Store(m.group)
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
	if handsOverState(kind) {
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
	if kind == C.tuttiCompute || kind == C.tuttiSendState || kind == C.tuttiReceiveState {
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

// handsOverState reports whether a member that is leaving still does a task, for the sake of a spare.
func handsOverState(kind C.tuttiTaskKind_t) bool {
	return kind == C.tuttiSave || kind == C.tuttiSendState
}

func (m *elasticMember) compute(_ context.Context, current *tutti.Comm) error {
	m.lend(current)
	return m.ask(C.tuttiCompute, nil).err
}

// lend gives the program a handle that lasts for as long as the group keeps the communicator.
func (m *elasticMember) lend(current *tutti.Comm) {
	next := (*communicator.Communicator)(current)
	if next != m.current {
		m.dropHandle()
		c := &comm{location: m.location, blocking: true, elastic: true, runtime: next, created: make(chan struct{})}
		close(c.created)
		m.current = next
		m.handle = comms.add(c)
	}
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

// streamingMember is the state of a member that has asked for the tasks that stream it.
type streamingMember struct{ *elasticMember }

func (m streamingMember) SendTo(_ context.Context, current *tutti.Comm, ranks []int) error {
	return m.askAbout(C.tuttiSendState, current, ranks)
}

func (m streamingMember) ReceiveFrom(_ context.Context, current *tutti.Comm, rank int) error {
	return m.askAbout(C.tuttiReceiveState, current, []int{rank})
}

func (m streamingMember) askAbout(kind C.tuttiTaskKind_t, current *tutti.Comm, ranks []int) error {
	var data []byte
	for _, rank := range ranks {
		data = binary.NativeEndian.AppendUint32(data, uint32(rank))
	}
	m.lend(current)
	return m.ask(kind, data).err
}

func (m *elasticMember) report(change elastic.Change) {
	names := func(members []elastic.Member) []string {
		list := []string{}
		for _, each := range members {
			list = append(list, each.Name)
		}
		return list
	}
	text, _ := json.Marshal(map[string]any{
		"steps": change.Steps, "members": names(change.Members), "rank": change.Rank,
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

//export coreSetElasticTimeout
func coreSetElasticTimeout(self *C.caller, handle C.uintptr_t, milliseconds C.int64_t) C.ncclResult_t {
	return with(self, &members, handle, func(m *elasticMember) error {
		if milliseconds < 0 || time.Duration(milliseconds) > math.MaxInt64/time.Millisecond {
			return invalid("a timeout of %d ms", int64(milliseconds))
		}
		group := m.opened.Load()
		if group == nil {
			return misused("a member has no timeout before its first tuttiBetweenSteps")
		}
		group.SetTimeout(time.Duration(milliseconds) * time.Millisecond)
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
		if handsOverState(C.tuttiTaskKind_t(m.pendingTask.Swap(0))) { // the loop has stopped waiting for any other kind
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
