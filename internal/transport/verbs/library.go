// Package verbs carries a link's bytes over RDMA, on reliable-connected queue pairs.
//
// Each end has a ring of registered memory that the other writes, with the place
// of each write as its immediate value. So writes may take any rail and arrive in
// any order, and no adapter touches a caller's buffer unless that was registered.
package verbs

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Library is libibverbs, as package rdma loads it. That keeps this one free of a dynamic linker.
type Library struct {
	Symbol func(name string) (uintptr, error)
	Call   func(function uintptr, args ...uintptr) (result, _, _ uintptr)
}

var (
	loader func() (*Library, error)

	// These are set by listDevices.
	lib                 *Library
	getEvent, ackEvents uintptr
)

// Provide says how to load the library. It is called during initialisation.
func Provide(load func() (*Library, error)) { loader = load }

// call calls a function by name, and returns errno as well.
//
//go:uintptrescapes
func call(name string, args ...uintptr) (uintptr, error) {
	function, err := lib.Symbol(name)
	locate, missing := lib.Symbol("__errno_location")
	if err = errors.Join(err, missing); err != nil {
		return 0, err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	errno, _, _ := lib.Call(locate)
	*at[int32](errno) = 0
	result, _, _ := lib.Call(function, args...)
	return result, fmt.Errorf("%s: %w", name, syscall.Errno(*at[int32](errno)))
}

// create calls a function that returns a pointer.
//
//go:uintptrescapes
func create(name string, args ...uintptr) (uintptr, error) {
	made, err := call(name, args...)
	if made == 0 {
		return 0, err
	}
	return made, nil
}

// do calls a function that returns an error number.
//
//go:uintptrescapes
func do(name string, args ...uintptr) error {
	if result, _ := call(name, args...); int32(result) != 0 {
		return fmt.Errorf("%s: %w", name, syscall.Errno(int32(result)))
	}
	return nil
}

// destroy frees what create made, if it did. Nothing could be done about a failure.
func destroy(name string, made uintptr) {
	if made != 0 {
		_ = do(name, made)
	}
}

// frame holds the arguments of the calls on the data path, which would otherwise be allocated.
type frame struct {
	args [3]uintptr
	bad  uintptr
}

func (f *frame) call(function, a, b, c uintptr) int {
	f.args = [3]uintptr{a, b, c}
	result, _, _ := lib.Call(function, f.args[:]...)
	return int(int32(result))
}

// operations are the three that move data. A post returns an error number, and
// sets bad, unless that is nil, to the first request that it did not take.
type operations struct {
	postSend, postRecv postFunc
	poll               func(f *frame, cq uintptr, into []cCompletion) int
}

type postFunc func(f *frame, qp *cQueuePair, first uintptr, bad *uintptr) syscall.Errno

// device is an adapter. Once open it stays so, for the life of the process.
type device struct {
	name       string
	handle     uintptr
	operations atomic.Pointer[operations]

	mu              sync.Mutex
	context, domain uintptr
	originals       *operations
	faultyRails     int
}

var listDevices = sync.OnceValues(func() (devices []*device, err error) {
	if loader == nil {
		return nil, errors.New("this program does not import package rdma")
	}
	if lib, err = loader(); err != nil {
		return nil, err
	}
	getEvent, err = lib.Symbol("ibv_get_cq_event")
	if err == nil {
		ackEvents, err = lib.Symbol("ibv_ack_cq_events")
	}
	if err != nil {
		return nil, err
	}
	var count int32
	list, err := create("ibv_get_device_list", uintptr(unsafe.Pointer(&count)))
	if errors.Is(err, syscall.ENOSYS) {
		return nil, errors.New("the kernel has no RDMA support loaded (ib_uverbs)")
	} else if err != nil {
		return nil, err
	}
	for _, handle := range unsafe.Slice(at[uintptr](list), count) {
		name, _ := call("ibv_get_device_name", handle)
		devices = append(devices, &device{name: unix.BytePtrToString(at[byte](name)), handle: handle})
	}
	return devices, nil
})

func (d *device) open() (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.context == 0 {
		if d.context, err = create("ibv_open_device", d.handle); err != nil {
			return err
		}
		d.originals = realOperations(at[cContext](d.context))
		d.operations.Store(d.originals)
	}
	if d.domain == 0 {
		d.domain, err = create("ibv_alloc_pd", d.context)
	}
	return err
}

func realOperations(c *cContext) *operations {
	post := func(function uintptr) postFunc {
		if function == 0 {
			return nil
		}
		return func(f *frame, qp *cQueuePair, first uintptr, bad *uintptr) syscall.Errno {
			result := f.call(function, addressOf(qp), first, addressOf(&f.bad))
			if result != 0 && bad != nil {
				*bad = f.bad
			}
			return syscall.Errno(max(result, -result)) // some providers negate it
		}
	}
	ops := &operations{postSend: post(c.postSend), postRecv: post(c.postRecv)}
	if c.pollCQ != 0 {
		ops.poll = func(f *frame, cq uintptr, into []cCompletion) int {
			return f.call(c.pollCQ, cq, uintptr(len(into)), addressOf(&into[0]))
		}
	}
	return ops
}

func (o *operations) complete() bool {
	return o != nil && o.postSend != nil && o.postRecv != nil && o.poll != nil
}
