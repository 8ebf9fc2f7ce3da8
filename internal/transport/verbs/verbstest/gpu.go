package verbstest

import (
	"bytes"
	"fmt"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// gpuMemory is a range of addresses that mean something only to a GPU.
type gpuMemory struct {
	gpu           int
	address, size uintptr
	needsFlush    bool
	bytes         []byte // nil once it is unmapped; written with both of the fabric's mutexes held
}

// gpuWrite is data that an adapter has written, and that the GPU cannot see yet.
type gpuWrite struct {
	region              *memoryRegion
	offset              uintptr // in the region's gpuMemory
	data                []byte
	source, destination *queuePair
}

// export is the range behind a dmabuf.
type export struct {
	memory        *gpuMemory
	address, size uintptr
}

// exportLabel is the content of a file that stands for a dmabuf. It holds the host's ID and an index in its exports.
const exportLabel = "dmabuf %d %d\n"

// SetGPUDirect says in which ways the host can register GPU memory. By default it has neither.
func (h *Host) SetGPUDirect(dmabuf, peermem bool) {
	h.fabric.locked(func() {
		h.dmabuf, h.peermem = dmabuf, peermem
		h.publishPeermem()
	})
}

// BreakPeerToPeer cuts the PCIe path between the host's adapters and its GPUs. Registrations and work requests still
// succeed, but reads of GPU memory give 0xff, and writes to it are lost.
func (h *Host) BreakPeerToPeer() { h.brokenPeerToPeer.Store(true) }

// GPUBytes returns the bytes that the host's adapters have moved between GPU memory and the network.
func (h *Host) GPUBytes() int64 { return load(h.fabric, &h.gpuBytes) }

// MapGPUMemory is [Host.MapMemoryOfGPU] for GPU 0.
func (h *Host) MapGPUMemory(address uintptr, bytes []byte, needsFlush bool) (unmap func()) {
	return h.MapMemoryOfGPU(0, address, bytes, needsFlush)
}

// MapMemoryOfGPU declares that the range at an address is memory of a GPU, and that bytes holds its contents.
// It panics if the range overlaps another on this host. Access through a registration that outlives unmap is a violation.
//
// If the memory needs a flush, what an adapter writes appears in bytes only when the same adapter next reads any memory
// of that GPU. It also appears when its memory region or queue pair is destroyed, since nothing may move after that.
func (h *Host) MapMemoryOfGPU(gpu int, address uintptr, bytes []byte, needsFlush bool) (unmap func()) {
	f := h.fabric
	m := &gpuMemory{gpu: gpu, address: address, size: uintptr(len(bytes)), needsFlush: needsFlush, bytes: bytes}
	f.locked(func() {
		if h.touchesGPU(address, m.size) {
			panic(fmt.Sprintf("verbstest: GPU memory at %#x is mapped twice", address))
		}
		h.gpuMemory = append(h.gpuMemory, m)
	})
	return func() {
		f.locked(func() {
			h.gpuMemory = slices.DeleteFunc(h.gpuMemory, func(other *gpuMemory) bool { return other == m })
			f.quiesced(func() { m.bytes = nil })
		})
	}
}

func (h *Host) touchesGPU(address, length uintptr) bool {
	return slices.ContainsFunc(h.gpuMemory, func(m *gpuMemory) bool {
		return address < m.address+m.size && m.address < address+length
	})
}

// gpuMemoryAround returns the GPU memory that a range overlaps, and whose pages hold all of the range, or nil.
func (h *Host) gpuMemoryAround(address, length uintptr) *gpuMemory {
	for _, m := range h.gpuMemory {
		start, size := pagesAround(m.address, m.size)
		if within(address, length, start, size) && address < m.address+m.size && m.address < address+length {
			return m
		}
	}
	return nil
}

// ExportDmabuf returns a descriptor for whole pages of one mapping of GPU memory. The caller closes it.
func (h *Host) ExportDmabuf(address uintptr, size int) (fd int, err error) {
	e := export{address: address, size: uintptr(size)}
	if size <= 0 || e.address%pageSize != 0 || e.size%pageSize != 0 {
		return -1, fmt.Errorf("%d bytes at %#x are not whole pages: %w", size, address, syscall.EINVAL)
	}
	var index int
	h.fabric.locked(func() {
		e.memory = h.gpuMemoryAround(e.address, e.size)
		index = len(h.exports)
		h.exports = append(h.exports, e)
	})
	if e.memory == nil {
		return -1, fmt.Errorf("%d bytes at %#x are not GPU memory: %w", size, address, syscall.EINVAL)
	}
	if fd, err = unix.MemfdCreate("dmabuf", unix.MFD_CLOEXEC); err != nil {
		return -1, err
	}
	if _, err = unix.Write(fd, fmt.Appendf(nil, exportLabel, h.id, index)); err != nil {
		unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

func (h *Host) exportOf(fd int) (export, syscall.Errno) {
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err != nil {
		return export{}, syscall.EBADF
	}
	var label [64]byte
	var host, index uintptr
	_, _ = unix.Pread(fd, label[:], 0) // a descriptor that cannot be read has no label
	_, err := fmt.Sscanf(string(label[:]), exportLabel, &host, &index)
	if err != nil || host != h.id || index >= uintptr(len(h.exports)) {
		return export{}, syscall.EINVAL
	}
	return h.exports[index], 0
}

// The methods below need the fabric's dma mutex, and not the other one.

// readGPU returns GPU memory as the adapter sees it. On PCIe a read does not pass the same device's earlier writes.
func (a *Adapter) readGPU(m *gpuMemory, offset uintptr, length int) []byte {
	if a.host.brokenPeerToPeer.Load() {
		return bytes.Repeat([]byte{0xff}, length)
	}
	a.unflushed = slices.DeleteFunc(a.unflushed, func(w gpuWrite) bool {
		if w.region.gpu.gpu != m.gpu {
			return false
		}
		w.land()
		return true
	})
	return m.bytes[offset:][:length]
}

func (a *Adapter) writeGPU(w gpuWrite) {
	switch {
	case a.host.brokenPeerToPeer.Load():
	case w.region.gpu.needsFlush:
		w.data = bytes.Clone(w.data)
		a.unflushed = append(a.unflushed, w)
	default:
		w.land()
	}
}

// settle lands the unflushed writes up to the last one that matches, so that they keep their order.
func (a *Adapter) settle(matches func(gpuWrite) bool) {
	for last, w := range slices.Backward(a.unflushed) {
		if matches(w) {
			for _, earlier := range a.unflushed[:last+1] {
				earlier.land()
			}
			a.unflushed = slices.Delete(a.unflushed, 0, last+1)
			return
		}
	}
}

func (w gpuWrite) land() {
	if memory := w.region.gpu.bytes; memory != nil {
		copy(memory[w.offset:], w.data)
	}
}
