package onesided

import (
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/rma"
)

// Eager data of a region on a GPU goes through bounce buffers in pinned host memory. The source's GPU gathers each
// chunk into one, and the destination's GPU scatters it from one. That is the way of all device memory, except between
// two GPUs of one host, where package rma copies directly.

func gpuFailed(err error) error { return fmt.Errorf("the GPU failed: %w", err) }

// packed returns a copy of the pieces whose destinations, or else whose sources, lie end to end as in a bounce buffer.
// Their other ends are in a region's memory, and count from the address of its first byte.
func (l pieceList) packed(destinations bool, mem *rma.Segments) pieceList {
	l = slices.Clone(l)
	at, first := 0, mem.Address(0)
	for i := range l {
		inBuffer, inRegion := &l[i].Src, &l[i].Dst
		if destinations {
			inBuffer, inRegion = inRegion, inBuffer
		}
		*inBuffer = at
		*inRegion = int(mem.Address(*inRegion) - first)
		at += l[i].Size
	}
	return l
}

// sendGathered sends the chunk from a bounce buffer.
// If the connection has no room, the flow keeps the buffer for its next turn.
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
	p.unreleased[len(p.unreleased)-1].free = bounceBuffer{f.region.mem.Device, f.gathered}.free
	f.gathered = nil
	return true
}

// gather copies the chunk from the GPU into a bounce buffer, and waits for that.
func (f *flow) gather(size int) (err error) {
	mem, device := f.region.mem, f.region.mem.Device
	if f.gathered, err = device.Borrow(f.peer.conn.MaxPayload()); err != nil {
		return err
	}
	copying, err := device.CopyPieces(f.gathered.At, mem.Address(0), f.peer.chunk.packed(true, mem), size, nil)
	if err == nil {
		copying.Cancel() // which waits for the copy
		_, err = copying.Done()
	}
	return err
}

func (f *flow) dropGathered() {
	bounceBuffer{f.region.mem.Device, f.gathered}.free()
	f.gathered = nil
}

// bounceBuffer is pinned host memory that has been borrowed from a device's pool. The zero value is none.
type bounceBuffer struct {
	device *gpu.Device
	block  *gpu.Block
}

func (s bounceBuffer) free() {
	if s.block != nil {
		s.device.Return(s.block)
	}
}

// bouncePayload is payloadBuffers for data whose region is on a GPU.
func (p *peer) bouncePayload(f *flow, size int) ([][]byte, error) {
	if device := f.region.mem.Device; p.bounce.device != device {
		block, err := device.Borrow(p.conn.MaxPayload())
		if err != nil {
			f.abort(gpuFailed(err))
			return p.payloadBuffers(dataFrame, nil, size)
		}
		p.bounce.free()
		p.bounce = bounceBuffer{device, block}
	}
	return append(p.parts[:0], p.bounce.block.Bytes[:size]), nil
}

// scatter has the GPU start to copy the chunk that has come into the peer's bounce buffer, which goes with the copy.
func (f *flow) scatter(size int) {
	p := f.peer
	mem := f.region.mem
	copying, err := mem.Device.CopyPieces(mem.Address(0), p.bounce.block.At, p.chunk.packed(false, mem), size, nil)
	if err != nil {
		f.abort(gpuFailed(err))
		return
	}
	p.pending = append(p.pending, pendingRead{&scattering{copying, p.bounce}, f, size, false})
	p.bounce = bounceBuffer{}
}

// scattering is an [rma.Completion] that gives its bounce buffer back.
type scattering struct {
	*gpu.Copying
	from bounceBuffer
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
	return len(p.pending) > 0 && p.pending[0].flow.region.mem.Device != nil && !p.pending[0].byAdapter
}

// returnBounceBuffers gives back the bounce buffers that a link still has. The connection must have closed.
func (p *peer) returnBounceBuffers() {
	p.bounce.free()
	for _, sent := range p.unreleased {
		if sent.free != nil {
			sent.free()
		}
	}
}
