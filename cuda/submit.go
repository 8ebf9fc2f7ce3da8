//go:build !nocuda

package cuda

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// maxBatch is the most waits and writes that go in one call. No command list has longer runs, except one with very many stages.
const maxBatch = 16

// memoryOperation is a CUstreamBatchMemOpParams that waits for a value or writes one. With no flags, a wait is for at least the value.
type memoryOperation struct {
	kind    uint64 // a CUstreamBatchMemOpType
	address gpu.Pointer
	value   uint64
	_       [3]uint64
}

func asMemoryOperation(c *gpu.Command) (op memoryOperation, ok bool) {
	const wait32, write32, wait64 = 1, 2, 4
	switch c.Kind {
	case gpu.WaitValue:
		return memoryOperation{kind: wait32, address: c.Src, value: uint64(c.Value)}, true
	case gpu.WaitWideValue:
		return memoryOperation{kind: wait64, address: c.Src, value: uint64(c.Value)}, true
	case gpu.WriteValue:
		return memoryOperation{kind: write32, address: c.Dst, value: uint64(c.Value)}, true
	}
	return op, false
}

func (d *driver) Submit(stream gpu.Stream, commands []gpu.Command) error {
	return d.inContext(func(f *frame) (err error) {
		for len(commands) > 0 && err == nil {
			n := f.collect(commands)
			if n > 0 {
				err = f.call(cuStreamBatchMemOp, uintptr(stream), uintptr(n), uintptr(unsafe.Pointer(&f.batch)), 0)
			} else {
				n, err = 1, d.submitOne(f, stream, &commands[0])
			}
			commands = commands[n:]
		}
		return err
	})
}

// collect puts the waits and writes at the start of some commands in the batch, and returns their number.
// One call for several of them takes less time both on the host and in the stream.
func (f *frame) collect(commands []gpu.Command) (n int) {
	for ; n < min(len(commands), maxBatch); n++ {
		op, ok := asMemoryOperation(&commands[n])
		if !ok {
			break
		}
		f.batch[n] = op
	}
	return n
}

func (d *driver) submitOne(f *frame, stream gpu.Stream, c *gpu.Command) error {
	var flags uintptr
	if c.External {
		flags = 1 // CU_EVENT_RECORD_EXTERNAL, and CU_EVENT_WAIT_EXTERNAL
	}
	switch c.Kind {
	case gpu.Memcpy:
		return f.call(cuMemcpyAsync, uintptr(c.Dst), uintptr(c.Src), uintptr(c.Size), uintptr(stream))
	case gpu.RecordEvent:
		return f.call(cuEventRecord, uintptr(c.Event), uintptr(stream), flags)
	case gpu.WaitEvent:
		return f.call(cuStreamWaitEvent, uintptr(stream), uintptr(c.Event), flags)
	}
	f.launchSize = uintptr(f.launch.Set(c))
	return f.call(cuLaunchKernel, d.kernels[c.Kernel], uintptr(c.Size), 1, 1, gpu.Threads, 1, 1, 0,
		uintptr(stream), 0, uintptr(unsafe.Pointer(&f.launchExtra)))
}

func (d *driver) NewEvent() (event gpu.Event, err error) {
	const withoutTiming = 2
	err = d.do(cuEventCreate, uintptr(unsafe.Pointer(&event)), withoutTiming)
	return event, err
}

func (d *driver) DestroyEvent(event gpu.Event) { _ = d.do(cuEventDestroy, uintptr(event)) }

func (d *driver) Reached(event gpu.Event) bool {
	err := d.do(cuEventQuery, uintptr(event))
	return err == nil || unless(notReady, err) != nil
}

func (d *driver) Order(first, then gpu.Stream) error {
	event, err := d.NewEvent()
	if err != nil {
		return err
	}
	defer d.DestroyEvent(event)
	if err := d.Submit(first, []gpu.Command{{Kind: gpu.RecordEvent, Event: event}}); err != nil {
		return err
	}
	return d.Submit(then, []gpu.Command{{Kind: gpu.WaitEvent, Event: event}})
}
