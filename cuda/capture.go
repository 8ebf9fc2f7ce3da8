//go:build !nocuda

package cuda

import (
	"errors"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// streamFacts holds what the driver says of a stream.
type streamFacts struct {
	context, graph uintptr
	capture        uint64
	status         int32
}

// The values of CUstreamCaptureStatus.
const (
	notCapturing = iota
	capturing
)

func (d *driver) inspect(s gpu.Stream) (facts streamFacts, err error) {
	err = d.inContext(func(f *frame) error {
		answer := &f.stream
		err := f.call(cuStreamGetCaptureInfo, uintptr(s),
			uintptr(unsafe.Pointer(&answer.status)), uintptr(unsafe.Pointer(&answer.capture)), uintptr(unsafe.Pointer(&answer.graph)), 0, 0)
		if err == nil {
			err = f.call(cuStreamGetCtx, uintptr(s), uintptr(unsafe.Pointer(&answer.context)))
		}
		facts = *answer
		return err
	})
	return facts, err
}

func (d *driver) Inspect(s gpu.Stream) (gpu.Capture, error) {
	f, err := d.inspect(s)
	switch {
	case err != nil:
		return 0, err
	case f.context != d.context:
		return 0, errors.New("the stream is another GPU's, or another context's")
	case f.status == notCapturing:
		return 0, nil
	case f.status != capturing:
		return 0, errors.New("an earlier error has invalidated the stream's capture")
	}
	return gpu.Capture(f.capture + 1), nil
}

// destructors holds the functions that wait for a graph's end, by the number that the driver passes back.
var (
	destructors    sync.Map
	lastDestructor atomic.Uintptr
)

// callDestructor returns the one C function through which the driver calls them.
var callDestructor = sync.OnceValue(func() uintptr {
	return purego.NewCallback(func(number uintptr) {
		if destroyed, found := destructors.LoadAndDelete(number); found {
			destroyed.(func())()
		}
	})
})

// OnGraphDestroyed gives the graph a user object. The graph's clones and executable graphs then hold it too.
func (d *driver) OnGraphDestroyed(s gpu.Stream, destroyed func()) error {
	const noDestructorSync, move = 1, 1
	f, err := d.inspect(s)
	if err != nil {
		return err
	}
	var object uintptr
	number := lastDestructor.Add(1)
	if err := d.do(cuUserObjectCreate, uintptr(unsafe.Pointer(&object)), number, callDestructor(), 1, noDestructorSync); err != nil {
		return err
	}
	destructors.Store(number, destroyed)
	if err = d.do(cuGraphRetainUserObject, f.graph, object, 1, move); err != nil {
		destructors.Delete(number)
		_ = d.do(cuUserObjectRelease, object, 1) // there is an error to return already
	}
	return err
}
