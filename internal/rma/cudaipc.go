package rma

import (
	"encoding/binary"
	"math"

	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
)

// deviceDescriptor says where exported memory is on a GPU.
type deviceDescriptor struct {
	Owner gpu.Identity
	Ref   gpu.Ref
	Size  int64
}

func (d *Local) exportDevice(m *Memory) *Descriptor {
	if !d.cudaIPC {
		return nil
	}
	if known := d.deviceExports[m.id]; known != nil {
		return known
	}
	ref, err := m.Device.Export(m.allocation, gpu.AddressOf(m.View))
	if err != nil {
		return nil
	}
	where := deviceDescriptor{Owner: m.Device.Identity(), Ref: ref, Size: int64(m.View.Size())}
	encoded, _ := binary.Append(nil, binary.LittleEndian, &where) // cannot fail, since the type has a fixed size
	d.exported[m.id] = true
	d.deviceExports[m.id] = &Descriptor{key: m.id, device: encoded}
	return d.deviceExports[m.id]
}

// deviceMapping is one of the peer's device memories, mapped into this process.
type deviceMapping struct {
	mapping *gpu.Mapping
	src     gpu.Pointer
	size    int
}

// mapDevice returns nil unless both memories are on GPUs.
func (d *Local) mapDevice(src *Descriptor, dst *Memory) Reader {
	if len(src.device) == 0 || dst.Device == nil || !d.cudaIPC {
		return nil
	}
	mapped, tried := d.deviceMappings[src.key]
	if !tried {
		var err error
		if mapped, err = newDeviceMapping(src.device, dst.Device); err != nil {
			d.ipcRefused(err)
		}
		d.deviceMappings[src.key] = mapped
	}
	if mapped == nil || !mapped.mapping.On(dst.Device) {
		return nil
	}
	return &deviceReader{*mapped, dst}
}

func newDeviceMapping(encoded []byte, device *gpu.Device) (*deviceMapping, error) {
	var where deviceDescriptor
	if _, err := binary.Decode(encoded, binary.LittleEndian, &where); err != nil {
		return nil, err
	}
	mapping, err := device.Map(&where.Owner, &where.Ref)
	if err != nil {
		return nil, err
	}
	return &deviceMapping{mapping, mapping.Address(&where.Ref), int(where.Size)}, nil
}

func (d *Local) unmapDevice(key uint64) {
	if mapped := d.deviceMappings[key]; mapped != nil {
		mapped.mapping.Release()
	}
	delete(d.deviceMappings, key)
}

// deviceReader copies a whole list from a peer's device memory with a kernel.
type deviceReader struct {
	deviceMapping
	dst *Memory
}

// maxLaunch is so large that only a transfer of some milliseconds takes a second launch.
const maxLaunch = 8 << 30

func (*deviceReader) Limits() (bytes, pieces int) { return maxLaunch, math.MaxInt }

func (r *deviceReader) ReadBlocks(b *memory.Blocks, head *gpu.Head) (Completion, error) {
	switch {
	case b.Src.End > r.size:
		return nil, errOutOfBounds
	case !gpu.CanCopyBlocks(b) || b.Count()*b.Size > maxLaunch:
		return nil, nil
	}
	copying, err := r.dst.Device.CopyBlocks(gpu.AddressOf(r.dst.View), r.src, b, head, r.mapping)
	if err != nil {
		return nil, err
	}
	return copying, nil
}

func (r *deviceReader) Read(pieces []memory.Piece) (bool, Completion, error) {
	bytes := 0
	for _, p := range pieces {
		if !within(p.Src, p.Size, r.size) {
			return false, nil, errOutOfBounds
		}
		bytes += p.Size
	}
	copying, err := r.dst.Device.CopyPieces(gpu.AddressOf(r.dst.View), r.src, pieces, bytes, r.mapping)
	return err == nil, copying, err
}
