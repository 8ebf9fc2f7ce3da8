//go:build !nocuda

package cuda

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// function is an entry point of libcuda. bindLibrary writes its address.
type function struct {
	name    string
	address uintptr
}

// functions lists the entry points that bindLibrary must find.
var functions []*function

func declare(name string) *function {
	functions = append(functions, &function{name: name})
	return functions[len(functions)-1]
}

var (
	cuInit           = declare("cuInit")
	cuGetErrorName   = declare("cuGetErrorName")
	cuGetErrorString = declare("cuGetErrorString")

	cuDeviceGetCount     = declare("cuDeviceGetCount")
	cuDeviceGet          = declare("cuDeviceGet")
	cuDeviceGetName      = declare("cuDeviceGetName")
	cuDeviceGetUUID      = declare("cuDeviceGetUuid_v2")
	cuDeviceGetPCIBusID  = declare("cuDeviceGetPCIBusId")
	cuDeviceGetAttribute = declare("cuDeviceGetAttribute")

	cuPrimaryRetain       = declare("cuDevicePrimaryCtxRetain")
	cuPrimaryRelease      = declare("cuDevicePrimaryCtxRelease_v2")
	cuCtxGetCurrent       = declare("cuCtxGetCurrent")
	cuCtxPush             = declare("cuCtxPushCurrent_v2")
	cuCtxPop              = declare("cuCtxPopCurrent_v2")
	cuCtxEnablePeerAccess = declare("cuCtxEnablePeerAccess")
	cuCtxGetDevice        = declare("cuCtxGetDevice")
	cuCtxGetID            = declare("cuCtxGetId")

	cuModuleLoadData    = declare("cuModuleLoadData")
	cuModuleGetFunction = declare("cuModuleGetFunction")
	cuModuleUnload      = declare("cuModuleUnload")

	cuMemAlloc                = declare("cuMemAlloc_v2")
	cuMemFree                 = declare("cuMemFree_v2")
	cuMemHostAlloc            = declare("cuMemHostAlloc")
	cuMemFreeHost             = declare("cuMemFreeHost")
	cuMemHostRegister         = declare("cuMemHostRegister_v2")
	cuMemHostUnregister       = declare("cuMemHostUnregister")
	cuMemHostGetDevicePointer = declare("cuMemHostGetDevicePointer_v2")
	cuPointerGetAttributes    = declare("cuPointerGetAttributes")
	cuIpcGet                  = declare("cuIpcGetMemHandle")
	cuIpcOpen                 = declare("cuIpcOpenMemHandle_v2")
	cuIpcClose                = declare("cuIpcCloseMemHandle")

	cuMemGetHandleForAddressRange = declare("cuMemGetHandleForAddressRange")

	cuStreamCreate     = declare("cuStreamCreate")
	cuStreamQuery      = declare("cuStreamQuery")
	cuStreamDestroy    = declare("cuStreamDestroy_v2")
	cuStreamGetCtx     = declare("cuStreamGetCtx")
	cuStreamBatchMemOp = declare("cuStreamBatchMemOp_v2")
	cuMemcpyAsync      = declare("cuMemcpyAsync")
	cuLaunchKernel     = declare("cuLaunchKernel")
	cuEventCreate      = declare("cuEventCreate")
	cuEventQuery       = declare("cuEventQuery")
	cuEventDestroy     = declare("cuEventDestroy_v2")
	cuEventRecord      = declare("cuEventRecordWithFlags")
	cuStreamWaitEvent  = declare("cuStreamWaitEvent")

	cuStreamGetCaptureInfo  = declare("cuStreamGetCaptureInfo_v2")
	cuUserObjectCreate      = declare("cuUserObjectCreate")
	cuUserObjectRelease     = declare("cuUserObjectRelease")
	cuGraphRetainUserObject = declare("cuGraphRetainUserObject")
	cuExchangeCaptureMode   = declare("cuThreadExchangeStreamCaptureMode")
)

// These values of CUresult are expected in some calls.
const (
	stubLibrary        = 34
	noDevice           = 100
	notReady           = 600
	peerAlreadyEnabled = 704
	contextDestroyed   = 709
)

// driverError is a CUresult other than success, and the function that returned it.
type driverError struct {
	function string
	code     int32
}

func (e driverError) Error() string {
	var name, words *byte
	_, _, _ = purego.SyscallN(cuGetErrorName.address, uintptr(e.code), uintptr(unsafe.Pointer(&name)))
	_, _, _ = purego.SyscallN(cuGetErrorString.address, uintptr(e.code), uintptr(unsafe.Pointer(&words)))
	return fmt.Sprintf("%s: %s (%s, %d)", e.function, unix.BytePtrToString(words), unix.BytePtrToString(name), e.code)
}

// unless returns err, unless that is the driver's error with that code.
func unless(code int32, err error) error {
	if failure, ok := errors.AsType[driverError](err); ok && failure.code == code {
		return nil
	}
	return err
}

//go:uintptrescapes
func (f *function) call(args ...uintptr) error { return f.result(purego.SyscallN(f.address, args...)) }

func (f *function) result(code, _, _ uintptr) error {
	if int32(code) != 0 {
		return driverError{f.name, int32(code)}
	}
	return nil
}

// library implements system with libcuda.
type library struct{}

// ipcHandle is a gpu.Handle in a form that purego can pass by value.
type ipcHandle struct{ A, B, C, D, E, F, G, H uint64 }

// ipcOpen is cuIpcOpenMemHandle. It takes a struct by value, which purego supports only in a registered function.
var ipcOpen func(at *gpu.Pointer, handle ipcHandle, flags uint32) int32

var errNoDriver = errors.New("no driver is installed")

// bindLibrary opens libcuda, and looks up all entry points.
var bindLibrary = sync.OnceValue(func() error {
	handle, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW)
	if err != nil {
		return fmt.Errorf("%w: %w", errNoDriver, err)
	}
	for _, f := range functions {
		if f.address, err = purego.Dlsym(handle, f.name); err != nil {
			return fmt.Errorf("the driver is older than 525: %w", err)
		}
	}
	purego.RegisterFunc(&ipcOpen, cuIpcOpen.address)
	return nil
})

// started is set once cuInit has succeeded.
var started atomic.Bool

// loadLibrary starts the driver. It tries again after a failure, which may have been a passing lack of memory.
func loadLibrary() error {
	if started.Load() {
		return nil
	}
	err := bindLibrary()
	if err == nil {
		err = cuInit.call(0)
	}
	if err == nil {
		started.Store(true)
	}
	return err
}

func (l *library) absent() bool {
	count, err := l.devices()
	return count == 0 && (unless(stubLibrary, err) == nil || errors.Is(err, errNoDriver))
}

func (*library) devices() (int, error) {
	if err := loadLibrary(); err != nil {
		return 0, unless(noDevice, err)
	}
	var count int32
	err := cuDeviceGetCount.call(uintptr(unsafe.Pointer(&count)))
	return int(count), err
}

func (*library) current() int {
	var device int32
	if loadLibrary() != nil || cuCtxGetDevice.call(uintptr(unsafe.Pointer(&device))) != nil {
		return 0
	}
	return int(device)
}

func (*library) holder(at gpu.Pointer) (ordinal int, onDevice bool) {
	if loadLibrary() != nil {
		return 0, false
	}
	q, err := query(at)
	return int(q.ordinal), err == nil && q.kind == inDeviceMemory
}

func deviceAt(ordinal int) (uintptr, error) {
	var device int32
	err := cuDeviceGet.call(uintptr(unsafe.Pointer(&device)), uintptr(ordinal))
	return uintptr(device), err
}

// The values of CUdevice_attribute that the probe asks for.
const (
	multiprocessors = 16
	capabilityMajor = 75
	capabilityMinor = 76
)

func attribute(device, which uintptr) (int, error) {
	var value int32
	err := cuDeviceGetAttribute.call(uintptr(unsafe.Pointer(&value)), which, device)
	return int(value), err
}

func (*library) describe(ordinal int) (string, int, error) {
	device, err := deviceAt(ordinal)
	if err != nil {
		return "", 0, err
	}
	var name [256]byte
	_ = cuDeviceGetName.call(uintptr(unsafe.Pointer(&name)), uintptr(len(name)), device) // the name is only for reports
	major, majorErr := attribute(device, capabilityMajor)
	minor, minorErr := attribute(device, capabilityMinor)
	if err = errors.Join(majorErr, minorErr); err != nil {
		major, minor = 0, 0
	}
	return unix.ByteSliceToString(name[:]), 10*major + minor, err
}

func (*library) open(ordinal int) (loader, error) {
	const blocksPerSM = 4 // as in the kernels' launch bounds
	d := &driver{
		self:    gpu.Identity{Process: uint64(wire.Self), Ordinal: int64(ordinal)},
		kernels: make(map[gpu.Kernel]uintptr),
	}
	var err error
	if d.device, err = deviceAt(ordinal); err != nil {
		return nil, err
	}
	count, err := attribute(d.device, multiprocessors)
	d.maxBlocks = blocksPerSM * count
	if err == nil {
		err = cuDeviceGetUUID.call(uintptr(unsafe.Pointer(&d.self.GPU)), d.device)
	}
	if err == nil {
		err = cuPrimaryRetain.call(uintptr(unsafe.Pointer(&d.context)), d.device)
	}
	if err == nil {
		d.contextID, err = d.currentContextID()
	}
	return d, err
}
