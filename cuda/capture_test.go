//go:build !nocuda

package cuda

import (
	"errors"
	"runtime"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

var (
	cuStreamBeginCapture = declare("cuStreamBeginCapture_v2")
	cuStreamEndCapture   = declare("cuStreamEndCapture")
	cuGraphInstantiate   = declare("cuGraphInstantiateWithFlags")
	cuGraphLaunch        = declare("cuGraphLaunch")
	cuGraphDestroy       = declare("cuGraphDestroy")
	cuGraphExecDestroy   = declare("cuGraphExecDestroy")
)

// capture implements capturer. It uses the global mode, in which a careless call from any thread spoils the capture.
// As PyTorch does, it keeps only the executable graph.
func (d *driver) capture(s gpu.Stream, record func()) (graph, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	const global = 0
	if err := d.inContext(func(*frame) error { return cuStreamBeginCapture.call(uintptr(s), global) }); err != nil {
		return graph{}, err
	}
	record()
	captured, executable := new(uintptr), new(uintptr)
	err := d.inContext(func(*frame) error { return cuStreamEndCapture.call(uintptr(s), uintptr(unsafe.Pointer(captured))) })
	if err == nil {
		err = errors.Join(d.do(cuGraphInstantiate, uintptr(unsafe.Pointer(executable)), *captured, 0), d.do(cuGraphDestroy, *captured))
	}
	launch := func(s gpu.Stream) error { return d.do(cuGraphLaunch, *executable, uintptr(s)) }
	return graph{launch, func() error { return d.do(cuGraphExecDestroy, *executable) }}, err
}
