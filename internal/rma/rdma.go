package rma

import (
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/link"
)

// MinRDMAPiece is the smallest piece that is worth a work request of its own.
// Smaller ones are faster when they are packed into the link's rings.
const MinRDMAPiece = 4 << 10

// pin pins the memory with the RDMA adapters. Host memory that is pinned also serves communicators in place.
func (m *Memory) pin(pin func(*memory.Registered) (transport.Registration, error)) (err error) {
	if m.Device != nil {
		m.registered = m.Device.RegisterForAdapters(gpu.AddressOf(m.View), m.View.Size())
	} else {
		m.registered = &memory.Registered{Bytes: m.View.Bytes(), Whole: true}
	}
	m.pinned, err = pin(m.registered)
	if m.pinned == nil {
		m.registered.Deregister()
	} else if m.Device == nil && m.shareable == nil {
		m.registered.Publish()
	}
	return err
}

// RDMA is the [Domain] of two processes on different hosts. Reads use the rails of the link between them.
// While that link runs over TCP, nothing is exported and reads fail.
type RDMA struct{ Link link.Conn }

// Export implements [Domain].
func (d RDMA) Export(m *Memory, pieceSize int) *Descriptor {
	if m.pinned == nil || pieceSize < MinRDMAPiece {
		return nil
	}
	remote := m.pinned.Remote(d.Link.Info().Rails)
	if remote.Keys == nil {
		return nil
	}
	return &Descriptor{rdma: remote}
}

// Map implements [Domain].
func (d RDMA) Map(src *Descriptor, dst *Memory) Reader {
	if src.rdma == nil || dst.pinned == nil {
		return nil
	}
	return &rdmaReader{link: d.Link, src: src.rdma, dst: dst.pinned}
}

// Revoke implements [Domain]. The peer holds only keys, which [Segments.Release] makes invalid.
func (RDMA) Revoke(*Memory) (key uint64, unmap bool) { return 0, false }

// Unmap implements [Domain].
func (RDMA) Unmap(uint64) {}

// rdmaReader has the adapter read a peer's memory.
type rdmaReader struct {
	link link.Conn
	src  *transport.RemoteMemory
	dst  transport.Registration
}

func (*rdmaReader) Limits() (bytes, pieces int) { return 256 << 10, transport.MaxRemotePieces }

func (r *rdmaReader) Read(pieces []memory.Piece) (bool, Completion, error) {
	fetch, err := r.link.ReadRemote(r.dst, r.src, pieces)
	if fetch == nil {
		return false, nil, err
	}
	return true, fetch, nil
}
