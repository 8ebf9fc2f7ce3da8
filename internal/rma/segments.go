package rma

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Segments is several memories under one range of offsets, in which segment i starts at i times a stride. The stride is
// larger than a segment, so bytes that are neighbours by their offsets always lie in the same segment.
// The zero value has no memory.
type Segments struct {
	Device *gpu.Device // nil for host memory

	all    []*Memory
	stride int
}

// RegisterSegments registers views that are all on the host, or all on one GPU. It takes an id for each from newID.
// For a single view the stride need only be its size.
func RegisterSegments(views []memory.View, stride int, newID func() uint64) (*Segments, error) {
	s := &Segments{Device: gpu.Of(views[0]), stride: stride}
	for _, view := range views {
		m, err := register(view, newID())
		if err != nil {
			s.Release()
			return nil, err
		}
		s.all = append(s.all, m)
	}
	return s, nil
}

// SameAllocation reports whether two views lie in one allocation of shareable or device memory.
func SameAllocation(a, b memory.View) bool {
	first, firstErr := register(a, 0)
	if firstErr != nil {
		return false
	}
	defer first.release()
	last, lastErr := register(b, 0)
	if lastErr != nil {
		return false
	}
	defer last.release()
	known := first.shareable != nil || first.Device != nil
	return known && first.shareable == last.shareable && first.allocation == last.allocation
}

// Pin pins the segments with the RDMA adapters. Call it before their first use with a Domain.
// If it fails, they can be used as before.
func (s *Segments) Pin(pin func(*memory.Registered) (transport.Registration, error)) error {
	for _, m := range s.all {
		if err := m.pin(pin); err != nil {
			return err
		}
	}
	return nil
}

// IsOne reports whether there is just one segment.
func (s *Segments) IsOne() bool { return len(s.all) == 1 }

// IsPinned reports whether Pin has succeeded.
func (s *Segments) IsPinned() bool { return len(s.all) > 0 && s.all[len(s.all)-1].pinned != nil }

// Release undoes RegisterSegments and Pin. An RDMA read that is still in flight then breaks the reader's path.
func (s *Segments) Release() {
	for _, m := range s.all {
		m.release()
	}
}

// split returns the segment in which an offset lies, and the offset within that.
func split(offset, stride int) (segment, within int) {
	if offset < stride {
		return 0, offset
	}
	return offset / stride, offset % stride
}

// Bytes returns the host memory at an offset.
func (s *Segments) Bytes(offset, size int) []byte {
	segment, within := split(offset, s.stride)
	return s.all[segment].View.Bytes()[within:][:size]
}

// Address returns the address of the device memory at an offset.
func (s *Segments) Address(offset int) gpu.Pointer {
	segment, within := split(offset, s.stride)
	return gpu.AddressOf(s.all[segment].View) + gpu.Pointer(within)
}

// Export is a descriptor for each of the source's segments. It travels as a [wire.Message].
type Export struct {
	stride   int
	segments []Descriptor
}

// Fields implements [wire.Message].
func (e *Export) Fields(c *wire.Codec) {
	wire.Number(c, &e.stride)
	wire.List(c, &e.segments, func(c *wire.Codec, d *Descriptor) { d.Fields(c) })
	c.Require(e.stride > 0 && len(e.segments) > 0)
}

// Export is [Domain.Export] for all segments. It returns nil if the domain declines any.
func (s *Segments) Export(d Domain, pieceSize int) *Export {
	e := &Export{stride: s.stride}
	for _, m := range s.all {
		descriptor := d.Export(m, pieceSize)
		if descriptor == nil {
			return nil
		}
		e.segments = append(e.segments, *descriptor)
	}
	return e
}

// Revoke is [Domain.Revoke] for all segments. It returns the keys that the peer should unmap.
func (s *Segments) Revoke(d Domain) (keys []uint64) {
	for _, m := range s.all {
		if key, unmap := d.Revoke(m); unmap {
			keys = append(keys, key)
		}
	}
	return keys
}

// SegmentReader copies from a peer's segments to this process's. It uses a [Reader] for one pair of them at a time.
type SegmentReader struct {
	domain Domain
	src    *Export
	dst    *Segments

	pair   [2]int // the destination's segment and the source's
	reader Reader // for that pair
	run    []memory.Piece
}

// Map is [Domain.Map] for all segments. If the domain declines any but the first, a read fails instead.
func (s *Segments) Map(d Domain, src *Export) *SegmentReader {
	reader := d.Map(&src.segments[0], s.all[0])
	if reader == nil {
		return nil
	}
	return &SegmentReader{domain: d, src: src, dst: s, reader: reader}
}

func (r *SegmentReader) single() bool { return len(r.src.segments) == 1 && r.dst.IsOne() }

// Limits is [Reader.Limits].
func (r *SegmentReader) Limits() (bytes, pieces int) { return r.reader.Limits() }

// ReadBlocks is [BlockReader.ReadBlocks], and declines unless each end is one segment.
func (r *SegmentReader) ReadBlocks(b *memory.Blocks, head *gpu.Head) (Completion, error) {
	if reader, takesBlocks := r.reader.(BlockReader); takesBlocks && r.single() {
		return reader.ReadBlocks(b, head)
	}
	return nil, nil
}

// Read copies pieces from the first on, or starts to, as far as there is room. It returns how many of their bytes are
// left for a later read. The Completion is nil if the copy is complete already.
func (r *SegmentReader) Read(pieces []memory.Piece) (left int, c Completion, err error) {
	var started completions
	for len(pieces) > 0 {
		run, err := r.nextRun(pieces)
		var room bool
		if err == nil {
			room, c, err = r.reader.Read(run)
		}
		if err != nil {
			started.Cancel()
			return 0, nil, err
		}
		if !room {
			break
		}
		if len(run) == len(pieces) && started == nil {
			return 0, c, nil
		}
		if c != nil {
			started = append(started, c)
		}
		pieces = pieces[len(run):]
	}
	for _, p := range pieces {
		left += p.Size
	}
	if started == nil {
		return left, nil, nil
	}
	return left, &started, nil
}

// nextRun turns to the segments of the first piece. It returns the leading pieces that lie in those, with offsets
// within them. The result is good until the next call.
func (r *SegmentReader) nextRun(pieces []memory.Piece) ([]memory.Piece, error) {
	if r.single() {
		return pieces, nil
	}
	r.run = r.run[:0]
	for _, p := range pieces {
		var pair [2]int
		pair[0], p.Dst = split(p.Dst, r.dst.stride)
		pair[1], p.Src = split(p.Src, r.src.stride)
		if pair != r.pair {
			if len(r.run) > 0 {
				break
			}
			if err := r.turnTo(pair); err != nil {
				return nil, err
			}
		}
		r.run = append(r.run, p)
	}
	return r.run, nil
}

func (r *SegmentReader) turnTo(pair [2]int) error {
	if pair[1] >= len(r.src.segments) {
		return errOutOfBounds
	}
	reader := r.domain.Map(&r.src.segments[pair[1]], r.dst.all[pair[0]])
	if reader == nil {
		return errNotMapped
	}
	r.pair, r.reader = pair, reader
	return nil
}

// completions is a [Completion] that stands for several.
type completions []Completion

func (all *completions) Done() (bool, error) {
	for len(*all) > 0 {
		done, err := (*all)[0].Done()
		if err != nil {
			all.Cancel()
		}
		if !done {
			return false, err
		}
		*all = slices.Delete(*all, 0, 1)
	}
	return true, nil
}

func (all *completions) Cancel() {
	for _, c := range *all {
		c.Cancel()
	}
}
