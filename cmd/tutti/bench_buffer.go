package main

import (
	"unsafe"

	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/cuda"
)

// buffer is memory that a benchmark fills and checks on the host. With a device, the operations use a copy there.
type buffer struct {
	host     []byte
	device   *cuda.Device // nil if the operations use host itself
	onDevice tutti.Buffer
}

func newBuffer(device *cuda.Device, host []byte) (b *buffer, err error) {
	b = &buffer{host: host, device: device}
	if device == nil {
		return b, nil
	}
	if b.onDevice, err = cuda.Alloc[byte](device, len(host)); err != nil {
		return nil, err
	}
	return b, b.upload()
}

// typed returns the memory that the operations use, as elements of type E.
func typed[E tutti.Element](b *buffer) tutti.Buffer {
	var element E
	length := len(b.host) / int(unsafe.Sizeof(element))
	if b.device == nil {
		return tutti.BufferAt[E](unsafe.Pointer(unsafe.SliceData(b.host)), length)
	}
	view, _ := cuda.Wrap[E](b.device, b.onDevice.Pointer(), length) // an operation would refuse the zero Buffer
	return view
}

func (b *buffer) upload() error {
	if b.device == nil {
		return nil
	}
	return b.device.Copy(b.onDevice, tutti.BufferOf(b.host))
}

func (b *buffer) download() error {
	if b.device == nil {
		return nil
	}
	return b.device.Copy(tutti.BufferOf(b.host), b.onDevice)
}

func (b *buffer) free() error {
	if b.device == nil {
		return nil
	}
	return b.device.Free(b.onDevice)
}
