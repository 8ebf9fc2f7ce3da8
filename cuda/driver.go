//go:build !nocuda

package cuda

import (
	"errors"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// driver implements gpu.Driver in a device's primary context, which is the one that the CUDA runtime and PyTorch use.
// The probe writes its fields. After that only peersEnabled changes.
type driver struct {
	self            gpu.Identity
	device, context uintptr
	contextID       uint64 // the handle stays the same when the program resets the GPU, and this does not
	maxBlocks       int
	modules         []uintptr
	streams         []gpu.Stream
	kernels         map[gpu.Kernel]uintptr
	peersEnabled    sync.Map // the ordinals of the GPUs to which peer access has been enabled
}

func (d *driver) currentContextID() (uint64, error) {
	id := new(uint64)
	err := cuCtxGetID.call(d.context, uintptr(unsafe.Pointer(id)))
	return *id, err
}

// do calls one function as relaxed does.
//
//go:uintptrescapes
func (d *driver) do(f *function, args ...uintptr) error {
	return d.relaxed(func() error { return f.call(args...) })
}

// relaxed runs calls in the device's context. It uses the relaxed capture mode, since an allocation, a mapping or a free
// would otherwise invalidate another thread's capture of a graph. After a reset it makes no call, because the
// driver would crash on an old stream's handle, or free memory that has since been given to someone else.
func (d *driver) relaxed(calls func() error) error {
	if id, err := d.currentContextID(); unless(contextDestroyed, err) == nil && id != d.contextID {
		return gpu.ErrReset
	}
	return d.inContext(func(*frame) error {
		const relaxed = 2
		mode := new(int32(relaxed))
		_ = cuExchangeCaptureMode.call(uintptr(unsafe.Pointer(mode)))
		defer func() { _ = cuExchangeCaptureMode.call(uintptr(unsafe.Pointer(mode))) }()
		return calls()
	})
}

// load loads a family's kernels. It looks each one up at once, since a lazy load at a launch would wait for every stream.
func (d *driver) load(family gpu.Family, ptx []byte) error {
	var module uintptr
	text := append(ptx, 0)
	if err := d.do(cuModuleLoadData, uintptr(unsafe.Pointer(&module)), uintptr(unsafe.Pointer(&text[0]))); err != nil {
		return err
	}
	d.modules = append(d.modules, module)
	for _, kernel := range family.Kernels() {
		var function uintptr
		name := []byte(kernel.String() + "\x00")
		err := d.do(cuModuleGetFunction, uintptr(unsafe.Pointer(&function)), module, uintptr(unsafe.Pointer(&name[0])))
		if err != nil {
			return err
		}
		d.kernels[kernel] = function
	}
	return nil
}

// abandon frees the streams and the modules one by one, since the program may keep the context alive.
// It ignores errors, because its caller already has one to return.
func (d *driver) abandon() {
	for _, stream := range d.streams {
		_ = d.do(cuStreamDestroy, uintptr(stream))
	}
	for _, module := range d.modules {
		_ = d.do(cuModuleUnload, module)
	}
	_ = cuPrimaryRelease.call(d.device)
}

func (d *driver) Identity() gpu.Identity { return d.self }
func (d *driver) MaxBlocks() int         { return d.maxBlocks }

func (d *driver) Alloc(size int) (at gpu.Pointer, err error) {
	err = d.do(cuMemAlloc, uintptr(unsafe.Pointer(&at)), uintptr(size))
	return at, err
}

func (d *driver) Free(at gpu.Pointer) error { return d.do(cuMemFree, uintptr(at)) }

// The values of CUmemorytype.
const (
	inPinnedMemory = 1
	inDeviceMemory = 2
)

// pointerFacts is what the driver says of an address.
type pointerFacts struct {
	kind, ordinal int32
	found         gpu.Allocation
}

// pointerAttributes lists the CUpointer_attribute of each field of pointerFacts.
var pointerAttributes = [...]int32{2, 9, 7, 11, 12}

func query(at gpu.Pointer) (pointerFacts, error) {
	f := frames.Get().(*frame)
	defer frames.Put(f)
	f.pointer = pointerFacts{}
	err := f.call(cuPointerGetAttributes, uintptr(len(pointerAttributes)),
		uintptr(unsafe.Pointer(&pointerAttributes)), uintptr(unsafe.Pointer(&f.pointerFields)), uintptr(at))
	return f.pointer, err
}

func (d *driver) Locate(at gpu.Pointer) (gpu.Allocation, error) {
	q, err := query(at)
	switch {
	case err != nil:
		return q.found, err
	case q.kind != inDeviceMemory:
		return q.found, gpu.ErrNotOnDevice
	case int64(q.ordinal) != d.self.Ordinal:
		return q.found, errors.New("it is on another GPU")
	default:
		return q.found, nil
	}
}

func (d *driver) IsPinned(at gpu.Pointer) bool {
	q, err := query(at)
	return err == nil && q.kind == inPinnedMemory
}

// portableAndMapped asks for host memory that every GPU of the process can address.
const portableAndMapped = 3

func (d *driver) Pin(size int) ([]byte, error) {
	var at *byte
	if err := d.do(cuMemHostAlloc, uintptr(unsafe.Pointer(&at)), uintptr(size), portableAndMapped); err != nil {
		return nil, err
	}
	return unsafe.Slice(at, size), nil
}

func (d *driver) Unpin(b []byte) { _ = d.do(cuMemFreeHost, uintptr(unsafe.Pointer(&b[0]))) }

func (d *driver) Register(b []byte) (at gpu.Pointer, err error) {
	if err = d.do(cuMemHostRegister, uintptr(unsafe.Pointer(&b[0])), uintptr(len(b)), portableAndMapped); err != nil {
		return 0, err
	}
	if err = d.do(cuMemHostGetDevicePointer, uintptr(unsafe.Pointer(&at)), uintptr(unsafe.Pointer(&b[0])), 0); err != nil {
		d.Unregister(b)
		return 0, err
	}
	return at, nil
}

func (d *driver) Unregister(b []byte) { _ = d.do(cuMemHostUnregister, uintptr(unsafe.Pointer(&b[0]))) }

func (d *driver) Export(base gpu.Pointer) (h gpu.Handle, err error) {
	err = d.do(cuIpcGet, uintptr(unsafe.Pointer(&h)), uintptr(base))
	return h, err
}

func (d *driver) Map(h *gpu.Handle) (at gpu.Pointer, err error) {
	const enablePeerAccess = 1
	err = d.relaxed(func() error {
		code := ipcOpen(&at, *(*ipcHandle)(unsafe.Pointer(h)), enablePeerAccess)
		return cuIpcOpen.result(uintptr(code), 0, 0)
	})
	return at, err
}

func (d *driver) Unmap(at gpu.Pointer) { _ = d.do(cuIpcClose, uintptr(at)) }

func (d *driver) EnablePeerAccess(ordinal int) error {
	if _, enabled := d.peersEnabled.Load(ordinal); enabled {
		return nil
	}
	var other uintptr
	device, err := deviceAt(ordinal)
	if err == nil {
		err = cuPrimaryRetain.call(uintptr(unsafe.Pointer(&other)), device)
	}
	if err == nil {
		err = unless(peerAlreadyEnabled, d.do(cuCtxEnablePeerAccess, other, 0))
	}
	if err == nil {
		d.peersEnabled.Store(ordinal, true)
	}
	return err
}

// Attachment asks for a flush before Hopper. It also does on Grace, where the host's flags reach the GPU over another link than PCIe.
func (d *driver) Attachment() (pciAddress string, needsFlush bool) {
	const hopper = 9
	address, _ := pciAddressOf(int(d.self.Ordinal)) // without it, the GPU is only at an unknown distance from the adapters
	major, _ := attribute(d.device, capabilityMajor)
	return address.String(), major < hopper || runtime.GOARCH == "arm64"
}

func (d *driver) ExportDmabuf(at gpu.Pointer, size int) (int, error) {
	const asDmabuf = 1
	var fd int32
	if err := d.do(cuMemGetHandleForAddressRange, uintptr(unsafe.Pointer(&fd)), uintptr(at), uintptr(size), asDmabuf, 0); err != nil {
		return -1, err
	}
	unix.CloseOnExec(int(fd))
	return int(fd), nil
}

func (d *driver) NewStream() (s gpu.Stream, err error) {
	const nonBlocking = 1
	err = d.do(cuStreamCreate, uintptr(unsafe.Pointer(&s)), nonBlocking)
	if err == nil {
		d.streams = append(d.streams, s)
	}
	return s, err
}

func (d *driver) Check(s gpu.Stream) error { return unless(notReady, d.do(cuStreamQuery, uintptr(s))) }
