package exec

import (
	"sync"
	"sync/atomic"

	"github.com/tutti-ccl/tutti/internal/engine/p2p"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/plan"
)

// A rank has two pieces of memory for its data, each made by the first operation that needs it. The window is on its GPU,
// and the other ranks of its host map it. The ring is pinned host memory, from which it sends and into which it receives.
// Both have a part for collectives, which the plans lay out, and slots for the chunks of messages.
//
//	window:  header | the plans' slots | slots for messages
//	ring:    the plans' scratch space | slots for sends | slots for receives
//
// With GPUDirect the plans' scratch space has a second place, on the GPU, as mirror.go describes.
//
// A message takes a slot only once its peer has called too, so it never keeps others waiting for long. Sends and
// receives have separate slots, since two ranks whose slots were all full of sends could not receive from each other.
const (
	messageSlots = 4

	windowSize       = 64 << 20
	windowMessagesAt = gpu.WindowHeaderSize + plan.WindowSlots*plan.WindowSlotSize
	windowChunk      = (windowSize - windowMessagesAt) / messageSlots

	ringSendsAt    = plan.RingSize
	ringReceivesAt = ringSendsAt + messageSlots*p2p.PipelineChunk
	ringSize       = ringReceivesAt + messageSlots*p2p.PipelineChunk
)

// needs says which of the two an operation uses.
type needs struct{ window, ring bool }

// ring is a rank's ring, which adapters use in place.
type ring struct {
	*gpu.Block
	registration *memory.Registered
	onDevice     *memory.Registered // nil without GPUDirect
}

func (x *Executor) newRing() (*ring, error) {
	block, err := x.device.NewRing(ringSize)
	if err != nil {
		return nil, err
	}
	r := &ring{Block: block, registration: &memory.Registered{Bytes: block.Bytes, Whole: true}}
	r.registration.Publish()
	if x.config.ReachesGPU() {
		if r.onDevice, err = x.device.NewRingOnDevice(plan.RingSize); err != nil {
			x.config.Log.Warn("tutti: device memory will cross the network from pinned memory", "rank", x.config.Rank, "reason", err)
		}
	}
	return r, nil
}

func (x *Executor) freeRing(r *ring) {
	r.registration.Deregister()
	x.device.FreeRing(r.Block)
	if r.onDevice != nil {
		x.device.FreeRingOnDevice(r.onDevice)
	}
}

// fixedMemory holds a rank's ring, and the state of its slots. Its window is in its own peer entry.
type fixedMemory struct {
	allocMu sync.Mutex // held to allocate or free either, which may block in the driver
	freed   bool       // guarded by allocMu
	ring    atomic.Pointer[ring]

	suspended bool // the window is to be freed once no peer maps it; guarded by Executor.mu

	// These belong to the progress thread.
	windowSlots, sendSlots, receiveSlots slots
}

// allocate makes sure that this rank has what an operation needs. It runs on the caller's goroutine.
func (x *Executor) allocate(n needs) error {
	m := &x.memory
	if (!n.window || x.hasWindow()) && (!n.ring || m.ring.Load() != nil) {
		return nil
	}
	m.allocMu.Lock()
	defer m.allocMu.Unlock()
	if m.freed {
		return errEnded
	}
	if n.ring && m.ring.Load() == nil {
		ring, err := x.newRing()
		if err != nil {
			return err
		}
		m.ring.Store(ring)
	}
	if !n.window || x.hasWindow() {
		return nil
	}
	window, ref, err := x.device.NewWindow(windowSize)
	if err != nil {
		return err
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	x.self.window = window
	x.self.shared.window = ref
	x.self.shared.windowID.Store(ref.ID)
	return nil
}

func (x *Executor) hasWindow() bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.self.window != nil
}

// windowOf returns the address of a rank's window, which it maps if need be. It returns 0 if the rank has none yet.
func (x *Executor) windowOf(p *peer) (gpu.Pointer, error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if p == x.self || p.window != nil && p.windowID == p.shared.windowID.Load() {
		return p.window.At, nil
	}
	p.releaseWindow()
	p.shared.windowUsers.Add(1) // before the look, so that either this rank sees no window or its owner sees a user
	ref, id := &p.shared.window, p.shared.windowID.Load()
	var err error
	if id != 0 {
		p.window, err = x.device.MapWindow(&p.Identity, ref)
	}
	if id == 0 || err != nil {
		p.shared.windowUsers.Add(-1)
		if err != nil {
			err = mappingError(p, err)
		}
		return 0, err
	}
	p.windowID = id
	return p.window.At, nil
}

// releaseWindow drops this rank's mapping of another's window.
func (p *peer) releaseWindow() {
	if p.window != nil {
		p.window.Release()
		p.window = nil
		p.shared.windowUsers.Add(-1)
	}
}

// releaseRingAndPeers drops the mappings of the other ranks' windows, and frees the ring. The caller holds allocMu and x.mu.
func (x *Executor) releaseRingAndPeers() {
	for _, p := range x.peers {
		if p != x.self {
			p.releaseWindow()
		}
	}
	if ring := x.memory.ring.Swap(nil); ring != nil {
		x.freeRing(ring)
	}
}

func (x *Executor) freeOwnWindow() {
	if x.self.window != nil {
		x.self.shared.windowID.Store(0)
		x.self.window.Release()
		x.self.window = nil
	}
}

// freeMemory frees the window and the ring for good. No kernel of this rank may use them any more.
func (x *Executor) freeMemory() {
	x.memory.allocMu.Lock()
	defer x.memory.allocMu.Unlock()
	x.memory.freed = true
	x.mu.Lock()
	defer x.mu.Unlock()
	x.releaseRingAndPeers()
	x.freeOwnWindow()
}
