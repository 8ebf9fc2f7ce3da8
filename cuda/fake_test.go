package cuda

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/reduce"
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
	launches, hostCopies, calls                        atomic.Int64
	beforeMap                                          func()

	mu      sync.Mutex // guards the fields below
	areas   []*fakeArea
	lastID  uint64
	streams [][]gpu.Command
	err     error
}

type fakeArea struct {
	gpu.Allocation
	bytes []byte
	kind  string // own, mapped or host
}

func (m *fakeMachine) process(ordinal int) *fakeDriver {
	self := gpu.Identity{Process: wire.Random(), GPU: [16]byte{byte(ordinal)}, Ordinal: int64(ordinal)}
	return &fakeDriver{machine: m, self: self, streams: make([][]gpu.Command, 1)}
}

func (d *fakeDriver) Identity() gpu.Identity     { return d.self }
func (d *fakeDriver) MaxBlocks() int             { return 8 }
func (d *fakeDriver) EnablePeerAccess(int) error { return nil }

func (d *fakeDriver) add(kind string, bytes []byte) gpu.Pointer {
	d.mu.Lock()
	defer d.mu.Unlock()
	at := gpu.Pointer(uintptr(unsafe.Pointer(&bytes[0])))
	if kind != "host" {
		at = 0x3000 << 32
		for slices.ContainsFunc(d.areas, func(a *fakeArea) bool { return a.Base == at }) {
			at += 1 << 32
		}
	}
	d.lastID++
	d.areas = append(d.areas, &fakeArea{gpu.Allocation{ID: d.lastID, Base: at, Size: len(bytes)}, bytes, kind})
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
	d.areas = slices.DeleteFunc(d.areas, func(a *fakeArea) bool { return a.Base == at })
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

// Alloc maps memory, which the race detector ignores: it cannot see what orders two ranks.
func (d *fakeDriver) Alloc(size int) (gpu.Pointer, error) {
	bytes, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return 0, err
	}
	d.machine.t.Cleanup(func() { _ = unix.Madvise(bytes, unix.MADV_DONTNEED) })
	return d.allocate("own", bytes)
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
	bytes := slices.Repeat([]byte{0xee}, size)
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
	return d.add("mapped", d.machine.exported[binary.LittleEndian.Uint64(h[:])]), nil
}

func (d *fakeDriver) NewStream() (gpu.Stream, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.streams = append(d.streams, nil)
	return gpu.Stream(len(d.streams) - 1), d.err
}

func (d *fakeDriver) Accepts(s gpu.Stream) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if int(s) >= len(d.streams) {
		return errors.New("no such stream")
	}
	return nil
}

func (d *fakeDriver) Order(first, then gpu.Stream) error {
	event := d.add("host", make([]byte, 64))
	return errors.Join(
		d.Submit(first, []gpu.Command{{Kind: gpu.WriteValue, Dst: event, Value: 1}}),
		d.Submit(then, []gpu.Command{{Kind: gpu.WaitValue, Src: event, Value: 1}}),
	)
}

func (d *fakeDriver) Check(gpu.Stream) error {
	d.calls.Add(1)
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.err
}

func (d *fakeDriver) fail(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.err = err
}

func (d *fakeDriver) Submit(s gpu.Stream, commands []gpu.Command) error {
	d.driverLock.RLock()
	defer d.driverLock.RUnlock()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.err == nil && len(commands) > 0 {
		d.busy.Add(int64(len(commands)))
		d.streams[s] = append(d.streams[s], commands...)
		if len(d.streams[s]) == len(commands) {
			go d.drain(s, commands[0])
		}
	}
	return d.err
}

// drain runs a stream's commands, of which c is the first, until the stream is empty.
func (d *fakeDriver) drain(s gpu.Stream, c gpu.Command) {
	for more := true; more; {
		d.execute(&c)
		d.mu.Lock()
		d.streams[s] = d.streams[s][1:]
		more = len(d.streams[s]) > 0
		if more {
			c = d.streams[s][0]
		}
		d.mu.Unlock()
		d.busy.Add(-1)
	}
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

func (d *fakeDriver) execute(c *gpu.Command) {
	if c.Kind == gpu.LaunchKernel {
		d.launches.Add(1)
		d.hold.Lock()
		defer d.hold.Unlock()
	}
	if d.Check(0) != nil {
		return
	}
	switch c.Kind {
	case gpu.WriteValue:
		d.word(c.Dst).Store(c.Value)
	case gpu.WaitValue:
		for word := d.word(c.Src); word.Load() < c.Value; {
			time.Sleep(20 * time.Microsecond)
		}
	case gpu.Memcpy:
		if d.find(c.Dst).kind != d.find(c.Src).kind {
			d.hostCopies.Add(1)
		}
		copy(at[byte](d, c.Dst, c.Size), at[byte](d, c.Src, c.Size))
	case gpu.LaunchKernel:
		d.launch(c.Kernel, c.Size, &c.Launch)
		d.word(c.Launch.Event).Store(c.Launch.EventValue)
	}
}

func (d *fakeDriver) launch(k gpu.Kernel, blocks int, l *gpu.Launch) {
	dst, src, count := gpu.Pointer(l.Args[0]), gpu.Pointer(l.Args[1]), int(l.Args[2])
	switch k.Family {
	case gpu.ScaleFamily:
		if count > 0 {
			to, from := elem.Type(l.Args[4]>>8), elem.Type(l.Args[4])
			out, in := at[byte](d, dst, count*to.Size()), at[byte](d, src, count*from.Size())
			reduce.Scale(unsafe.Pointer(&out[0]), to, unsafe.Pointer(&in[0]), from, count, math.Float64frombits(l.Args[3]))
		}
	case gpu.BlocksFamily:
		count = min(count, blocks*int(l.Args[3]))
		size, shift := int(uint32(l.Args[4])), l.Args[4]>>32
		if size > 0 {
			for _, p := range at[[2]uint32](d, l.Job, count) {
				copy(at[byte](d, dst+gpu.Pointer(p[0])<<shift, size), at[byte](d, src+gpu.Pointer(p[1])<<shift, size))
			}
			return
		}
		for _, p := range at[[3]gpu.Pointer](d, l.Job, count) {
			copy(at[byte](d, dst+p[0], int(p[2])), at[byte](d, src+p[1], int(p[2])))
		}
	default:
		if l.AbortFlag != 0 {
			running := d.word(l.AbortFlag + 4 + 4*gpu.Pointer(l.Slot))
			running.Store(1)
			defer running.Store(0)
		}
		if l.AbortFlag == 0 || d.word(l.AbortFlag).Load() == 0 {
			d.runJob(k.Type, at[uint64](d, l.Job, int(l.JobWords)))
		}
	}
}

func (d *fakeDriver) runJob(typ elem.Type, words []uint64) {
	op, weights, task := reduce.Op(words[1]), words[3:][:words[2]], words[3+words[2]:]
	for range words[0] {
		size, inputs, outputs := int(task[0]), task[3:][:task[1]], task[3+task[1]:][:task[2]]
		task = task[3+len(inputs)+len(outputs):]
		result := slices.Clone(at[byte](d, gpu.Pointer(inputs[0]), size))
		job := reduce.Job{Op: op, Type: typ, Size: size, Out: unsafe.Pointer(&result[0])}
		for i, input := range inputs {
			weight := 1.0
			if op == reduce.ScaledSum {
				weight = float64(int64(weights[i]))
				if typ.IsFloat() {
					weight = math.Float64frombits(weights[i])
				}
			}
			job.Inputs = append(job.Inputs, unsafe.Pointer(&at[byte](d, gpu.Pointer(input), size)[0]))
			job.Weights = append(job.Weights, weight)
		}
		if op != reduce.None {
			job.Run()
		}
		for _, output := range outputs {
			copy(at[byte](d, gpu.Pointer(output), size), result)
		}
	}
}
