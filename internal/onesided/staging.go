package onesided

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// Between two GPUs of one host, the destination maps the source and copies a whole list in one launch. On any
// other route a GPU gathers each portion into pinned host memory, or scatters it from there.

func gpuFailed(err error) error { return fmt.Errorf("the GPU failed: %w", err) }

// deviceOffer says where a region is on a GPU.
type deviceOffer struct {
	Owner gpu.Identity
	Ref   gpu.Ref
	Size  int64
}

func (n *nearby) offerOnDevice(r *Region) *offer {
	if !r.agent.values.IPC {
		return nil
	}
	ref, err := r.device.Export(r.allocation, gpu.AddressOf(r.view))
	if err != nil {
		return nil
	}
	encoded, _ := binary.Append(nil, binary.LittleEndian, &deviceOffer{r.device.Identity(), ref, int64(r.ref.size)})
	n.passed[r.ref.generation] = true
	return &offer{Generation: r.ref.generation, OnDevice: encoded}
}

func (n *nearby) readerOnDevice(o *offer, into *Region) reader {
	var from deviceOffer
	if _, err := binary.Decode(o.OnDevice, binary.LittleEndian, &from); err != nil || into.device == nil || !into.agent.values.IPC {
		return nil
	}
	m, tried := n.onDevice[o.Generation]
	if !tried {
		var err error
		if m, err = into.device.Map(&from.Owner, &from.Ref); err != nil {
			m = nil
			into.agent.values.Log.Warn("tutti: device memory will be staged through the host", "agent", n.peer.address, "reason", err)
		}
		n.onDevice[o.Generation] = m
	}
	if m == nil || !m.On(into.device) {
		return nil
	}
	return &deviceReader{into, m, m.Address(&from.Ref), int(from.Size)}
}

type deviceReader struct {
	into    *Region
	mapping *gpu.Mapping
	from    gpu.Pointer
	size    int
}

// portion is so large that only a transfer of some milliseconds takes a second launch.
func (*deviceReader) portion() (bytes, pieces int) { return 8 << 30, math.MaxInt }

func (r *deviceReader) read(pieces pieceList) (bool, receipt, error) {
	bytes := 0
	for _, p := range pieces {
		if bytes += p.Size; !fits(p.Src, p.Size, r.size) {
			return false, nil, ErrOutOfBounds
		}
	}
	copying, err := r.into.device.CopyPieces(gpu.AddressOf(r.into.view), r.from, pieces, bytes, r.mapping)
	return err == nil, copying, err
}

// packed returns the pieces with their destinations, or else their sources, end to end.
func (l pieceList) packed(destinations bool) pieceList {
	l, at := slices.Clone(l), 0
	for i := range l {
		if destinations {
			l[i].Dst = at
		} else {
			l[i].Src = at
		}
		at += l[i].Size
	}
	return l
}

// sendGathered sends the portion from pinned memory. What has been gathered is kept until the route has room.
func (p *peer) sendGathered(f *flow, size int) bool {
	if f.gathered == nil {
		if err := f.gather(size); err != nil {
			f.abort(gpuFailed(err))
			return false
		}
	}
	if !p.sendWhole(headerOf(dataFrame, f.id), f.gathered.Bytes[:size]) {
		return false
	}
	p.unreleased[len(p.unreleased)-1].free, f.gathered = staging{f.region.device, f.gathered}.free, nil
	return true
}

func (f *flow) gather(size int) (err error) {
	device := f.region.device
	if f.gathered, err = device.Borrow(f.peer.route.MaxPayload()); err != nil {
		return err
	}
	copying, err := device.CopyPieces(f.gathered.At, gpu.AddressOf(f.region.view), f.peer.portion.packed(true), size, nil)
	if err == nil {
		copying.Cancel()
		_, err = copying.Done()
	}
	return err
}

func (f *flow) dropGathered() {
	staging{f.region.device, f.gathered}.free()
	f.gathered = nil
}

// staging is pinned memory that has been borrowed, or none.
type staging struct {
	device *gpu.Device
	block  *gpu.Block
}

func (s staging) free() {
	if s.block != nil {
		s.device.Return(s.block)
	}
}

func (p *peer) roomInStaging(f *flow, size int) ([][]byte, error) {
	if device := f.region.device; p.staging.device != device {
		block, err := device.Borrow(p.route.MaxPayload())
		if err != nil {
			f.abort(gpuFailed(err))
			return p.roomFor(dataFrame, nil, size)
		}
		p.staging.free()
		p.staging = staging{device, block}
	}
	return append(p.parts[:0], p.staging.block.Bytes[:size]), nil
}

// scatter has the GPU take the portion that has come into staging.
func (f *flow) scatter(size int) {
	p := f.peer
	copying, err := f.region.device.CopyPieces(gpu.AddressOf(f.region.view), p.staging.block.At, p.portion.packed(false), size, nil)
	if err != nil {
		f.abort(gpuFailed(err))
		return
	}
	p.pending, p.staging = append(p.pending, pendingRead{&scattering{copying, p.staging}, f, size}), staging{}
}

// scattering is a receipt that gives its staging memory back.
type scattering struct {
	*gpu.Copying
	from staging
}

func (s *scattering) Done() (bool, error) {
	done, err := s.Copying.Done()
	if done {
		s.from.free()
	}
	return done, err
}

func (s *scattering) Cancel() {
	s.Copying.Cancel()
	_, _ = s.Done()
}

// awaitsGPU reports whether there is work that will wake nobody when it is done.
func (p *peer) awaitsGPU() bool { return len(p.pending) > 0 && p.pending[0].flow.region.device != nil }

// returnStaging is called once the route has closed.
func (p *peer) returnStaging() {
	p.staging.free()
	for _, sent := range p.unreleased {
		if sent.free != nil {
			sent.free()
		}
	}
}
