package rma

import (
	"errors"

	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Domain is one end of the memory access between two processes. [Local] and [RDMA] implement it.
type Domain interface {
	// Export returns what the peer needs to read m, in pieces of about pieceSize bytes.
	// It returns nil if the peer cannot read m, or if sending the data would be faster.
	Export(m *Memory, pieceSize int) *Descriptor

	// Map returns a Reader from the memory that the peer has exported, or nil if this end cannot read it into dst.
	Map(src *Descriptor, dst *Memory) Reader

	// Revoke ends the exports of m, which is about to be released.
	// If it reports unmap, the peer holds a mapping that nothing uses any more, and should call Unmap with the key.
	Revoke(m *Memory) (key uint64, unmap bool)

	// Unmap is the peer's side of Revoke.
	Unmap(key uint64)
}

// Reader copies from a peer's memory to memory of this process.
type Reader interface {
	// Limits returns the most bytes and pieces that one Read should be given.
	Limits() (bytes, pieces int)

	// Read copies the pieces, or starts to. It reports false if there is no room for another read yet.
	// The Completion is nil if the copy is complete already.
	Read(pieces []memory.Piece) (started bool, c Completion, err error)
}

// BlockReader is a [Reader] that can take a whole list of blocks at once, which spares the caller from listing their pieces.
type BlockReader interface {
	// ReadBlocks starts to copy the blocks. It returns neither a Completion nor an error if they must be read as pieces.
	// Head is nil, or has been packed for this list by the destination's device.
	ReadBlocks(b *memory.Blocks, head *gpu.Head) (Completion, error)
}

// Completion stands for a copy that an adapter or a GPU makes in the background.
type Completion interface {
	// Done reports whether all the data has landed. After an error, no more of it will.
	Done() (bool, error)

	// Cancel returns once no more data can land.
	Cancel()
}

var (
	errOutOfBounds = errors.New("a piece lies outside the mapped memory")
	errNotMapped   = errors.New("a segment cannot be mapped")
)

// Descriptor tells a peer where to read exported memory. It travels as a [wire.Message].
type Descriptor struct {
	key    uint64 // names the peer's mapping, on one host
	offset int    // of the memory in that mapping, for a memfd
	rdma   *transport.RemoteMemory
	device []byte // an encoded deviceDescriptor
}

// Fields implements [wire.Message].
func (d *Descriptor) Fields(c *wire.Codec) {
	wire.Number(c, &d.key)
	wire.Number(c, &d.offset)
	wire.Optional(c, &d.rdma)
	c.Bytes(&d.device)
}

// Memory is one of the [Segments] that a caller has registered, as the source or the destination of reads.
type Memory struct {
	View   memory.View
	Device *gpu.Device // nil for host memory

	id         uint64
	shareable  *memory.Shareable      // the allocation that it lies in, or nil
	allocation gpu.Allocation         // the same on a device
	registered *memory.Registered     // nil until it is pinned
	pinned     transport.Registration // nil unless RDMA adapters can reach it
}

// register finds out what kind of memory a view is, and keeps a shareable allocation alive until release.
// The id must differ from that of any other memory that is exported through the same Domain.
func register(view memory.View, id uint64) (*Memory, error) {
	m := &Memory{View: view, Device: gpu.Of(view), id: id}
	if m.Device == nil {
		m.shareable = memory.Hold(view)
		return m, nil
	}
	var err error
	m.allocation, err = m.Device.Locate(view)
	if err != nil {
		return nil, err
	}
	return m, nil
}

func (m *Memory) release() {
	m.registered.Deregister()
	if m.shareable != nil {
		m.shareable.Release()
	}
}
