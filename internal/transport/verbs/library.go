package verbs

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Library is libibverbs, as package rdma loads it.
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

// Provide says how to load the library. Package rdma calls it during initialisation, as a database driver
// registers itself, so that only a program that imports that package is dynamically linked.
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

// device is an adapter. Once open it stays so, for the life of the process.
type device struct {
	name   string
	handle uintptr

	// open sets these under mu, and they never change afterwards.
	mu              sync.Mutex
	context, domain uintptr
	operations      *Operations
}

// listDevices loads the library and lists the adapters, once.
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
		d.operations = operationsOf(at[cContext](d.context))
	}
	if d.domain == 0 {
		d.domain, err = create("ibv_alloc_pd", d.context)
	}
	return err
}

// openOperations opens the device, and returns its operations.
func (d *device) openOperations() (*Operations, error) {
	if err := d.open(); err != nil {
		return nil, err
	}
	if !d.operations.Complete() {
		return nil, errors.New("its provider cannot post and poll")
	}
	return d.operations, nil
}
