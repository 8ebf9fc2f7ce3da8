package rma

import (
	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// Local is the [Domain] of two processes on one host. It maps shareable host memory and device memory,
// and keeps each mapping until the peer revokes it, so that only the first read pays for it.
type Local struct {
	socket int  // a Unix socket to the peer, which carries the file descriptors of memfds
	hungUp bool // the peer has closed it

	cudaIPC    bool
	ipcRefused func(reason error)

	// What this end has exported.
	exported      map[uint64]bool                    // by the id of the Memory
	memfds        map[*memory.Shareable]*memfdExport // the allocations that those lie in
	deviceExports map[uint64]*Descriptor             // for those on a GPU, by the same id

	// What the peer has exported, by key.
	hostMappings   map[uint64]*hostMapping
	deviceMappings map[uint64]*deviceMapping // nil for memory that could not be mapped
}

// NewLocal takes over a connected, non-blocking Unix socket. If cudaIPC is set, device memory is exported and mapped
// too, and ipcRefused is called once for each of the peer's memories that the driver refuses to map.
func NewLocal(socket int, cudaIPC bool, ipcRefused func(reason error)) *Local {
	return &Local{
		socket:         socket,
		cudaIPC:        cudaIPC,
		ipcRefused:     ipcRefused,
		exported:       make(map[uint64]bool),
		memfds:         make(map[*memory.Shareable]*memfdExport),
		deviceExports:  make(map[uint64]*Descriptor),
		hostMappings:   make(map[uint64]*hostMapping),
		deviceMappings: make(map[uint64]*deviceMapping),
	}
}

// Socket returns the file descriptor that becomes readable when [Local.Poll] has work to do.
func (d *Local) Socket() int { return d.socket }

// HungUp reports whether Poll has found the socket closed: the peer has died, or has closed its Domain.
func (d *Local) HungUp() bool { return d.hungUp }

// Export implements [Domain].
func (d *Local) Export(m *Memory, _ int) *Descriptor {
	if m.Device != nil {
		return d.exportDevice(m)
	}
	return d.exportMemfd(m)
}

// Map implements [Domain].
func (d *Local) Map(src *Descriptor, dst *Memory) Reader {
	if len(src.device) > 0 || dst.Device != nil {
		return d.mapDevice(src, dst)
	}
	return d.mapMemfd(src, dst)
}

// Revoke implements [Domain].
func (d *Local) Revoke(m *Memory) (key uint64, unmap bool) {
	if !d.exported[m.id] {
		return 0, false
	}
	delete(d.exported, m.id)
	if m.Device != nil {
		delete(d.deviceExports, m.id)
		return m.id, true
	}
	return d.revokeMemfd(m)
}

// Unmap implements [Domain].
func (d *Local) Unmap(key uint64) {
	d.Poll() // the memfd may still be in the socket
	d.unmapMemfd(key)
	d.unmapDevice(key)
}

// Close unmaps all of the peer's memory, and closes the socket.
func (d *Local) Close() {
	for key := range d.hostMappings {
		d.unmapMemfd(key)
	}
	for key := range d.deviceMappings {
		d.unmapDevice(key)
	}
	_ = unix.Close(d.socket)
}

// within reports whether size bytes at an offset lie inside memory of a given length.
func within(offset, size, length int) bool { return offset >= 0 && size >= 0 && size <= length-offset }
