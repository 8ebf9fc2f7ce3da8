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
	ref, err := m.Device.Export(m.allocation, gpu.AddressOf(m.View))
	if err != nil {
		return nil
	}
	where := deviceDescriptor{Owner: m.Device.Identity(), Ref: ref, Size: int64(m.View.Size())}
	encoded, _ := binary.Append(nil, binary.LittleEndian, &where) // cannot fail, since the type has a fixed size
	d.exported[m.id] = true
	return &Descriptor{key: m.id, device: encoded}
}

// mapDevice returns nil unless both memories are on GPUs.
func (d *Local) mapDevice(src *Descriptor, dst *Memory) Reader {
	var where deviceDescriptor
	_, err := binary.Decode(src.device, binary.LittleEndian, &where)
	if err != nil || dst.Device == nil || !d.cudaIPC {
		return nil
	}
	mapping, tried := d.deviceMappings[src.key]
	if !tried {
		mapping, err = dst.Device.Map(&where.Owner, &where.Ref)
		if err != nil {
			mapping = nil
			d.ipcRefused(err)
		}
		d.deviceMappings[src.key] = mapping
	}
	if mapping == nil || !mapping.On(dst.Device) {
		return nil
	}
	return &deviceReader{mapping: mapping, src: mapping.Address(&where.Ref), size: int(where.Size), dst: dst}
}

func (d *Local) unmapDevice(key uint64) {
	if mapping := d.deviceMappings[key]; mapping != nil {
		mapping.Release()
	}
	delete(d.deviceMappings, key)
}

// deviceReader copies a whole list of pieces from a peer's device memory in one kernel launch.
type deviceReader struct {
	mapping *gpu.Mapping
	src     gpu.Pointer
	size    int // of the source
	dst     *Memory
}

// maxLaunch is so large that only a transfer of some milliseconds takes a second launch.
const maxLaunch = 8 << 30

func (*deviceReader) Limits() (bytes, pieces int) { return maxLaunch, math.MaxInt }

func (r *deviceReader) ReadBlocks(b *memory.Blocks) (Completion, error) {
	switch {
	case b.Src.End > r.size:
		return nil, errOutOfBounds
	case !gpu.CanCopyBlocks(b) || b.Count()*b.Size > maxLaunch:
		return nil, nil
	}
	copying, err := r.dst.Device.CopyBlocks(gpu.AddressOf(r.dst.View), r.src, b, r.mapping)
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
