package onesided

import (
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// Between two GPUs of one host, the destination maps the source and copies a whole list in one launch. On any
// other route a GPU gathers each portion into pinned host memory, or scatters it from there.

func gpuFailed(err error) error { return fmt.Errorf("the GPU failed: %w", err) }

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
	p.unreleased[len(p.unreleased)-1].free, f.gathered = staging{f.region.mem.Device, f.gathered}.free, nil
	return true
}

func (f *flow) gather(size int) (err error) {
	device := f.region.mem.Device
	if f.gathered, err = device.Borrow(f.peer.route.MaxPayload()); err != nil {
		return err
	}
	copying, err := device.CopyPieces(f.gathered.At, gpu.AddressOf(f.region.mem.View), f.peer.portion.packed(true), size, nil)
	if err == nil {
		copying.Cancel()
		_, err = copying.Done()
	}
	return err
}

func (f *flow) dropGathered() {
	staging{f.region.mem.Device, f.gathered}.free()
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
	if device := f.region.mem.Device; p.staging.device != device {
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
	copying, err := f.region.mem.Device.CopyPieces(gpu.AddressOf(f.region.mem.View), p.staging.block.At, p.portion.packed(false), size, nil)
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
func (p *peer) awaitsGPU() bool {
	return len(p.pending) > 0 && p.pending[0].flow.region.mem.Device != nil
}

// returnStaging is called once the route has closed.
func (p *peer) returnStaging() {
	p.staging.free()
	for _, sent := range p.unreleased {
		if sent.free != nil {
			sent.free()
		}
	}
}
