package verbstest

import (
	"slices"
	"sync/atomic"

	"github.com/tutti-ccl/tutti/internal/topo/topotest"
)

// Host is a made-up machine, with its adapters and its copy of libibverbs.
type Host struct {
	Sysfs *topotest.Sysfs

	// These never change once the constructor has returned.
	fabric   *Fabric
	id       uintptr // unique in the process
	index    int     // in the fabric
	adapters []*Adapter

	hidden     []string
	open       Objects
	registered int64

	lacksCopyOnFork bool
	forkInitialized bool
	hasRegistered   bool // it is too late for ibv_fork_init

	dmabuf, peermem  bool
	brokenPeerToPeer atomic.Bool
	gpuMemory        []*gpuMemory
	exports          []export
	gpuBytes         int64
}

// Objects counts the objects that have been created and not destroyed.
type Objects struct {
	Contexts, PDs, MRs, CQs, Channels, QPs int //nolint:revive // QPs is the plural of QP, and not the initialism QPS
}

// Adapters returns the adapters in the order of their rails, with a front end last.
func (h *Host) Adapters() []*Adapter { return slices.Clone(h.adapters) }

// Adapter returns the adapter with a name. It panics if the host has none.
func (h *Host) Adapter(name string) *Adapter {
	for _, a := range h.adapters {
		if a.Name == name {
			return a
		}
	}
	panic("verbstest: the host has no adapter " + name)
}

// LackCopyOnFork gives the host an old kernel, on which ibv_fork_init must precede the first registration.
func (h *Host) LackCopyOnFork() { h.fabric.locked(func() { h.lacksCopyOnFork = true }) }

// Hide gives the host an old library, which lacks a symbol.
func (h *Host) Hide(symbol string) { h.fabric.locked(func() { h.hidden = append(h.hidden, symbol) }) }

// Open counts the host's live objects.
func (h *Host) Open() Objects { return load(h.fabric, &h.open) }

// RegisteredBytes returns the sum of the lengths of the live memory regions that lie in host memory.
func (h *Host) RegisteredBytes() int64 { return load(h.fabric, &h.registered) }
