package cuda

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/transport/verbs/verbstest"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// fakeMachine is a host with simulated GPUs. An IPC handle is an index into exported.
type fakeMachine struct {
	t        testing.TB
	mu       sync.Mutex
	exported [][]byte
}

// fakeDriver implements gpu.Driver for one simulated process. Its device addresses mean nothing to the host or to another
// process, and are used again once freed. As in CUDA, a free waits for all streams, and blocks launches and allocations meanwhile.
type fakeDriver struct {
	machine    *fakeMachine
	self       gpu.Identity
	driverLock sync.RWMutex // held to free, and shared to launch or allocate
	busy       atomic.Int64 // the commands that are queued or running
	hold       sync.Mutex   // held to keep kernels from starting

	refusesExport, refusesMap, refusesRegister, isFull atomic.Bool
	losesPeerWrites                                    atomic.Bool
	beforeMap                                          func()
	spoilMapping                                       func(shared []byte) []byte // if set, returns what a mapping shows

	// fabricHost, unless it is nil, has adapters that may reach the GPU, which then needs a flush.
	fabricHost *verbstest.Host
	base       gpu.Pointer // is added to all device addresses, for a test whose processes must not share any

	launches, lockstepLaunches, calls atomic.Int64
	widest                            atomic.Int64 // the most thread blocks in a launch
	reduced, hostBytes                atomic.Int64 // the bytes that kernels have reduced, and have read or written in host memory

	mu      sync.Mutex // guards the fields below
	areas   []*fakeArea
	lastID  uint64
	streams []*fakeStream
	events  map[gpu.Event]*fakeEvent
	err     error
}

type fakeArea struct {
	gpu.Allocation
	bytes []byte
	kind  string // own, mapped or host
	unmap func() // takes it from the fabric; may be nil
}

func (m *fakeMachine) process(ordinal int) *fakeDriver {
	self := gpu.Identity{Process: wire.Random(), GPU: [16]byte{byte(ordinal)}, Ordinal: int64(ordinal)}
	return &fakeDriver{machine: m, self: self, streams: []*fakeStream{{}}, events: make(map[gpu.Event]*fakeEvent)}
}

// open returns a new process and its device. The GPU is reset when the test ends, since a process can have only so many.
func (m *fakeMachine) open(ordinal int) (*fakeDriver, *gpu.Device) {
	return m.openDriver(m.process(ordinal))
}

func (m *fakeMachine) openDriver(fake *fakeDriver) (*fakeDriver, *gpu.Device) {
	device, err := gpu.Open(fake)
	if err != nil {
		panic(err)
	}
	m.t.Cleanup(func() {
		fake.fail(gpu.ErrReset)
		_ = device.Check()
	})
	return fake, device
}

func (d *fakeDriver) Identity() gpu.Identity     { return d.self }
func (d *fakeDriver) MaxBlocks() int             { return 4 * gpu.LinkBlocks }
func (d *fakeDriver) EnablePeerAccess(int) error { return nil }

func (d *fakeDriver) Attachment() (pciAddress string, needsFlush bool) {
	if d.fabricHost == nil {
		return "", true
	}
	return d.fabricHost.Sysfs.GPUs[d.self.Ordinal].Address.String(), true
}

func (d *fakeDriver) ExportDmabuf(at gpu.Pointer, size int) (int, error) {
	if d.fabricHost == nil {
		return -1, errors.New("not supported")
	}
	return d.fabricHost.ExportDmabuf(uintptr(at), size)
}

func (d *fakeDriver) add(kind string, bytes []byte) gpu.Pointer {
	d.mu.Lock()
	defer d.mu.Unlock()
	at := gpu.Pointer(uintptr(unsafe.Pointer(&bytes[0])))
	if kind != "host" {
		at = 0x3000<<32 + d.base
		for slices.ContainsFunc(d.areas, func(a *fakeArea) bool { return a.Base == at }) {
			at += 1 << 32
		}
	}
	d.lastID++
	area := &fakeArea{Allocation: gpu.Allocation{ID: d.lastID, Base: at, Size: len(bytes)}, bytes: bytes, kind: kind}
	if kind == "own" && d.fabricHost != nil {
		area.unmap = d.fabricHost.MapMemoryOfGPU(int(d.self.Ordinal), uintptr(at), bytes, true)
	}
	d.areas = append(d.areas, area)
	return at
}

// allocate is add for an area that takes memory, and so fails on a full GPU.
func (d *fakeDriver) allocate(kind string, bytes []byte) (gpu.Pointer, error) {
	d.driverLock.RLock()
	defer d.driverLock.RUnlock()
	if d.isFull.Load() {
		return 0, errors.New("out of memory")
	}
	return d.add(kind, bytes), nil
}

func (d *fakeDriver) remove(at gpu.Pointer) {
	d.calls.Add(1)
	d.driverLock.Lock()
	defer d.driverLock.Unlock()
	for d.busy.Load() > 0 {
		time.Sleep(100 * time.Microsecond)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.areas = slices.DeleteFunc(d.areas, func(a *fakeArea) bool {
		if a.Base == at && a.unmap != nil {
			a.unmap()
		}
		return a.Base == at
	})
}

func (d *fakeDriver) find(at gpu.Pointer) *fakeArea {
	d.mu.Lock()
	defer d.mu.Unlock()
	contains := func(a *fakeArea) bool { return at >= a.Base && at < a.Base+gpu.Pointer(a.Size) }
	if i := slices.IndexFunc(d.areas, contains); i >= 0 {
		return d.areas[i]
	}
	return new(fakeArea)
}

func (d *fakeDriver) count(kind string) (n int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, a := range d.areas {
		if a.kind == kind {
			n++
		}
	}
	return n
}

// bytes returns the memory of one kind that the driver has.
func (d *fakeDriver) bytes(kind string) (n int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, a := range d.areas {
		if a.kind == kind {
			n += a.Size
		}
	}
	return n
}

// newMemory maps memory, which the race detector ignores: it cannot see what orders two ranks.
// The start of it is not zero, as that of a GPU's need not be.
func (d *fakeDriver) newMemory(size int) []byte {
	bytes, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		panic(err)
	}
	copy(bytes, slices.Repeat([]byte{0xee}, 8<<10))
	d.machine.t.Cleanup(func() { _ = unix.Madvise(bytes[min(size, 1<<20):], unix.MADV_DONTNEED) })
	return bytes
}

func (d *fakeDriver) Alloc(size int) (gpu.Pointer, error) {
	return d.allocate("own", d.newMemory(size))
}

func (d *fakeDriver) Free(at gpu.Pointer) error {
	d.remove(at)
	return nil
}

func (d *fakeDriver) Locate(at gpu.Pointer) (gpu.Allocation, error) {
	d.calls.Add(1)
	if a := d.find(at); a.kind == "own" {
		return a.Allocation, nil
	}
	return gpu.Allocation{}, errors.New("it is not device memory")
}

func (d *fakeDriver) Pin(size int) ([]byte, error) {
	bytes := d.newMemory(size)
	_, err := d.allocate("host", bytes)
	return bytes, err
}

func (d *fakeDriver) Unpin(b []byte)               { d.remove(gpu.Pointer(uintptr(unsafe.Pointer(&b[0])))) }
func (d *fakeDriver) Unregister(b []byte)          { d.Unpin(b) }
func (d *fakeDriver) IsPinned(at gpu.Pointer) bool { return d.find(at).kind == "host" }
func (d *fakeDriver) Unmap(at gpu.Pointer)         { d.remove(at) }

func (d *fakeDriver) Register(b []byte) (gpu.Pointer, error) {
	if d.refusesRegister.Load() {
		return 0, errors.New("it cannot be registered")
	}
	return d.allocate("host", b)
}

func (d *fakeDriver) Export(base gpu.Pointer) (h gpu.Handle, err error) {
	if d.refusesExport.Swap(false) {
		return h, errors.New("not exportable")
	}
	m := d.machine
	m.mu.Lock()
	defer m.mu.Unlock()
	binary.LittleEndian.PutUint64(h[:], uint64(len(m.exported)))
	m.exported = append(m.exported, d.find(base).bytes)
	return h, nil
}

func (d *fakeDriver) Map(h *gpu.Handle) (gpu.Pointer, error) {
	if d.beforeMap != nil {
		d.beforeMap()
	}
	if d.refusesMap.Load() {
		return 0, errors.New("IPC is refused")
	}
	d.machine.mu.Lock()
	defer d.machine.mu.Unlock()
	shared := d.machine.exported[binary.LittleEndian.Uint64(h[:])]
	if d.spoilMapping != nil {
		shared = d.spoilMapping(shared)
	}
	return d.add("mapped", shared), nil
}

func (d *fakeDriver) Check(gpu.Stream) error {
	d.calls.Add(1)
	return d.broken()
}

func (d *fakeDriver) broken() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.err
}

func (d *fakeDriver) fail(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.err = err
}

// at returns the elements at a device address. It panics for an address that a GPU would fault on.
func at[T any](d *fakeDriver, address gpu.Pointer, count int) []T {
	a, size := d.find(address), count*int(unsafe.Sizeof(*new(T)))
	if a.kind == "" || int(address-a.Base)+size > a.Size {
		panic(fmt.Sprintf("illegal access of %d bytes at %#x", size, address))
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&a.bytes[address-a.Base])), count)
}

func (d *fakeDriver) word(address gpu.Pointer) *atomic.Uint32 {
	return &at[atomic.Uint32](d, address, 1)[0]
}

func (d *fakeDriver) wideWord(address gpu.Pointer) uint64 {
	return uint64(d.word(address+4).Load())<<32 | uint64(d.word(address).Load())
}
