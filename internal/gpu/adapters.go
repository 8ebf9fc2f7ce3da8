package gpu

import (
	"os"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/memory"
)

// adapterSampleSize is the start of a device's sample, on which network adapters test their access.
const adapterSampleSize = 16

// ForAdapters returns what a network adapter needs to know of the GPU. The first call may block in the driver.
func (d *Device) ForAdapters() *memory.GPU { return d.forAdapters() }

func (d *Device) describeForAdapters() *memory.GPU {
	g := &memory.GPU{Mark: d.self.mark(), Sample: d.exportForAdapters(d.sample, adapterSampleSize)}
	g.PCIAddress, g.NeedsFlush = d.driver.Attachment()
	g.Sample.GPU = g
	return g
}

// RegisterForAdapters lets network adapters pin some device memory, until that is deregistered. It may block in the driver.
func (d *Device) RegisterForAdapters(at Pointer, size int) *memory.Registered {
	m := d.exportForAdapters(at, size)
	m.GPU = d.ForAdapters()
	return m
}

func (d *Device) exportForAdapters(at Pointer, size int) *memory.Registered {
	m := &memory.Registered{Bytes: unsafe.Slice((*byte)(d.View(at, size, elem.Uint8).Data), size), Whole: true}
	page := os.Getpagesize()
	offset := int(at % Pointer(page))
	fd, err := d.driver.ExportDmabuf(at-Pointer(offset), (offset+size+page-1)/page*page)
	if err != nil {
		m.NoDmabuf = err
	} else {
		m.Dmabuf = &memory.Dmabuf{FD: fd, Offset: offset}
	}
	return m
}

// PointerTo returns the address of registered device memory, or of pinned host memory.
func PointerTo(bytes []byte) Pointer {
	return Pointer(uintptr(unsafe.Pointer(unsafe.SliceData(bytes))))
}
