//go:build !nocuda

package cuda

import (
	"runtime"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// frame holds the arguments and the results of the calls that every operation makes. What the driver reads or writes must be
// on the heap, and a small collective would spend more time on allocating that than on its launch. So frames are pooled.
type frame struct {
	arguments [11]uintptr

	context       uintptr
	stream        streamFacts
	pointer       pointerFacts
	pointerFields [len(pointerAttributes)]unsafe.Pointer

	launch      gpu.TaskLaunch
	launchSize  uintptr
	launchExtra launchExtra
	batch       [maxBatch]memoryOperation
}

// launchExtra is the last argument of cuLaunchKernel. Unlike a list of parameters, it can give less than the kernel declares.
type launchExtra struct {
	bufferKey uintptr
	buffer    *gpu.TaskLaunch
	sizeKey   uintptr
	size      *uintptr
	_         uintptr // CU_LAUNCH_PARAM_END
}

var frames = sync.Pool{New: func() any {
	f := new(frame)
	p := &f.pointer
	f.pointerFields = [...]unsafe.Pointer{
		unsafe.Pointer(&p.kind), unsafe.Pointer(&p.ordinal),
		unsafe.Pointer(&p.found.ID), unsafe.Pointer(&p.found.Base), unsafe.Pointer(&p.found.Size),
	}
	const bufferPointer, bufferSize = 1, 2 // CU_LAUNCH_PARAM_BUFFER_POINTER and _SIZE
	f.launchExtra = launchExtra{bufferKey: bufferPointer, buffer: &f.launch, sizeKey: bufferSize, size: &f.launchSize}
	return f
}}

// call is function.call for arguments that point only into the frame, or to variables of the package.
func (f *frame) call(function *function, arguments ...uintptr) error {
	n := copy(f.arguments[:], arguments)
	return function.result(purego.SyscallN(function.address, f.arguments[:n]...))
}

// inContext runs calls with the device's context current on this thread, and then restores the thread's own context.
func (d *driver) inContext(calls func(*frame) error) error {
	f := frames.Get().(*frame)
	defer frames.Put(f)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := f.call(cuCtxGetCurrent, uintptr(unsafe.Pointer(&f.context))); err != nil {
		return err
	}
	if f.context == d.context {
		return calls(f)
	}
	if err := f.call(cuCtxPush, d.context); err != nil {
		return err
	}
	defer func() { _ = f.call(cuCtxPop, 0) }() // it was just pushed
	return calls(f)
}
