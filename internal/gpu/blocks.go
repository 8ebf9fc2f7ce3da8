package gpu

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// Copying is a list of pieces that one kernel is copying.
type Copying struct {
	script *script // nil once it has ended
	err    error
}

const (
	// A block of threads takes about this many bytes, in up to this many pieces.
	perBlock   = 64 << 10
	mostPieces = 64
	pieceWords = int(unsafe.Sizeof(memory.Piece{})) / 8
)

// CopyPieces starts to copy pieces, of that many bytes in all, between two buffers that this GPU can reach. If
// one lies in a mapping, that is held meanwhile.
func (d *Device) CopyPieces(dst, src Pointer, pieces []memory.Piece, bytes int, held *Mapping) (*Copying, error) {
	most := len(pieces) + bytes/perBlock
	s, err := d.newScript(d.forBlocks, blocksTicket, 0, pieceWords*most)
	if err != nil {
		return nil, err
	}
	if held != nil {
		held.hold()
		s.mappings = append(s.mappings, held)
	}
	at, room := s.newJob(pieceWords * most)
	list, n := unsafe.Slice((*memory.Piece)(unsafe.Pointer(&room[0])), most), 0
	for _, p := range pieces {
		for ; p.Size > perBlock; n++ {
			list[n], p = memory.Piece{Dst: p.Dst, Src: p.Src, Size: perBlock}, memory.Piece{Dst: p.Dst + perBlock, Src: p.Src + perBlock, Size: p.Size - perBlock}
		}
		list[n], n = p, n+1
	}
	each := max(min(perBlock/max(bytes/n, 1), mostPieces, n/d.driver.Width()), 1)
	s.run(Kernel{Family: BlocksFamily}, (n+each-1)/each, Launch{Job: at, Args: [5]uint64{uint64(dst), uint64(src), uint64(n), uint64(each)}})
	if err := s.submit(len(s.commands)); err != nil {
		s.retire()
		return nil, err
	}
	d.tend() // who would notice that the GPU has broken
	return &Copying{script: s}, nil
}

// Done reports whether all has been copied. After an error nothing more will be.
func (c *Copying) Done() (bool, error) {
	if s := c.script; s != nil {
		if passed := s.passed(); passed || s.device.Err() != nil {
			if c.script = nil; !passed {
				c.err = s.device.Err()
			}
			s.retire()
		}
	}
	return c.script == nil && c.err == nil, c.err
}

// Cancel returns once the kernel has ended.
func (c *Copying) Cancel() {
	if c.script != nil {
		_ = c.script.device.wait(c.script.passed) // Done reports it
		_, _ = c.Done()
	}
}

// Identity returns the device's.
func (d *Device) Identity() Identity { return d.self }
