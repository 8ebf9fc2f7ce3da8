package shm

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// This file has the two tables behind offers: this rank's allocations that it has offered, and its mappings of those of its peers.
//
// Nothing tells a rank that a peer has freed an allocation. The peer empties the memory, and the empty mapping stays until the peer
// offers another allocation under the same file descriptor. So neither table outgrows the most descriptors that its owner had at once.

// export is an allocation that this rank has offered.
type export struct {
	*memory.Shareable
	mapped bool // by all the peers

	// After a peer has failed to map it, perhaps only for a passing shortage, some calls are staged before it is offered again.
	backOff, staged int
}

// firstBackOff doubles with each failure, so that tries which can never succeed soon cost nothing.
const firstBackOff = 8

// backsOff reports whether a call on the allocation is to be staged, and counts the call.
func (e *export) backsOff() bool {
	e.staged++
	return !e.mapped && e.staged <= e.backOff
}

func (e *export) tried(mapped bool) {
	e.mapped = mapped
	e.backOff, e.staged = max(2*e.backOff, firstBackOff), 0
}

type exports struct {
	byFD   map[int]*export
	recent [2]*export // of the last source and the last destination, which spares the process's lock
}

// find returns the export of the allocation in which a source (0) or a destination (1) lies, or nil if that is ordinary memory.
func (x *exports) find(which int, buffer []byte) *export {
	if e := x.recent[which]; e != nil && e.Contains(buffer) {
		return e
	}
	allocation := memory.Expose(buffer)
	if allocation == nil {
		return nil
	}
	e := x.byFD[allocation.FD()]
	if e == nil || e.Shareable != allocation {
		if x.byFD == nil {
			x.byFD = make(map[int]*export)
		}
		e = &export{Shareable: allocation}
		x.byFD[allocation.FD()] = e
	}
	x.recent[which] = e
	return e
}

// mapping is a peer's allocation, mapped for reading.
type mapping struct {
	serial uint64
	bytes  []byte
}

type peerMappings struct {
	bySerial map[uint64]*mapping
	byFD     map[int32]*mapping
	recent   [2]*mapping // of the last source and the last destination
}

type mappings struct {
	peers   []peerMappings
	refusal func(error)
}

// maxMappings bounds the mappings of all communicators together. Linux allows a process 65,530 by default, and Go's runtime dies without one.
const maxMappings = 16 << 10

var (
	processMappings atomic.Int32
	errManyMappings = fmt.Errorf("this process has mapped %d of its peers' allocations: %w", maxMappings, unix.ENOMEM)
)

// address returns where a peer's source (0) or destination (1) lies in this process. It maps the allocation if need be,
// and reports whether it could.
func (m *mappings) address(rank, which int, offer *offerRegion) (at unsafe.Pointer, found bool) {
	peer, buffer := &m.peers[rank], offer.buffers[which]
	if buffer.serial == 0 {
		return nil, true
	}
	mapped := peer.recent[which]
	if mapped == nil || mapped.serial != buffer.serial {
		mapped = peer.bySerial[buffer.serial]
	}
	if mapped == nil {
		var err error
		if mapped, err = peer.add(buffer.serial, offer.identity[which]); err != nil {
			m.refusal(err)
			return nil, false
		}
	}
	peer.recent[which] = mapped
	return unsafe.Pointer(&mapped.bytes[buffer.offset]), true
}

func (p *peerMappings) add(serial uint64, identity memory.Identity) (*mapping, error) {
	if p.bySerial == nil {
		p.bySerial, p.byFD = make(map[uint64]*mapping), make(map[int32]*mapping)
	}
	p.drop(identity.FD)
	if processMappings.Load() >= maxMappings {
		return nil, errManyMappings
	}
	bytes, err := identity.View()
	if err != nil {
		return nil, err
	}
	processMappings.Add(1)
	mapped := &mapping{serial: serial, bytes: bytes}
	p.bySerial[serial], p.byFD[identity.FD] = mapped, mapped
	return mapped, nil
}

// drop unmaps the allocation that has, or had, one of the peer's descriptors.
func (p *peerMappings) drop(fd int32) {
	if old := p.byFD[fd]; old != nil {
		_ = unix.Munmap(old.bytes)
		processMappings.Add(-1)
		delete(p.bySerial, old.serial)
		delete(p.byFD, fd)
		p.recent = [2]*mapping{}
	}
}

func (m *mappings) dropAll() {
	for rank := range m.peers {
		for fd := range m.peers[rank].byFD {
			m.peers[rank].drop(fd)
		}
	}
}
