package exec

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// With GPUDirect, a plan's scratch space lies on the GPU, and the adapters use it there. The engine still names places in the
// pinned ring, which mirrors that memory. The ring is touched only when data cannot go directly: when a peer sends a small
// piece, or when a link has failed over to TCP or to a distant adapter in the middle of the plan.
// The batch's worker then copies between the two, because the progress thread must not call the driver.

// minMirrored is the size of the smallest transfers that are worth GPUDirect. Smaller ones are faster through the pinned ring,
// where they need no rendezvous and no flush.
const minMirrored = 128 << 10

// mirror implements transport.Mirror for one collective.
type mirror struct {
	*batch
	ring     *ring
	arrivals [][]byte   // the parts of the ring that have yet to be copied to the GPU
	copying  gpu.Ticket // of those that the next tick waits for; 0 if there are none
}

// placeScratch puts the plan's scratch space on the GPU if all the plan's links can reach that, and otherwise in the ring.
func (p *collective) placeScratch() {
	x := p.executor
	ring := x.memory.ring.Load()
	p.addresses.ring = ring.At
	isLargeTransfer := func(s plan.Step) bool {
		return s.Action == plan.Send && p.plan.Span(&s.From, s.Width) >= minMirrored ||
			s.Action == plan.Recv && p.plan.Span(&s.To, s.Width) >= minMirrored
	}
	if ring.onDevice != nil && slices.ContainsFunc(p.plan.Steps, isLargeTransfer) && x.config.ReachDevice(p.plan.Peers, ring.onDevice.Bytes) {
		p.mirror = &mirror{batch: p.batch, ring: ring}
		p.addresses.ring = gpu.PointerTo(ring.onDevice.Bytes)
	}
}

// Mirror implements engine.TaskRunner.
func (p *collective) Mirror() transport.Mirror {
	if p.mirror == nil {
		return nil
	}
	return p.mirror
}

// OnDevice implements transport.Mirror.
func (m *mirror) OnDevice(part []byte) []byte {
	return m.ring.onDevice.Bytes[m.ring.registration.Offset(part):][:len(part)]
}

// inRing returns the address at which kernels find a part of the ring.
func (m *mirror) inRing(part []byte) gpu.Pointer {
	return m.ring.At + gpu.Pointer(m.ring.registration.Offset(part))
}

// CopyToHost implements transport.Mirror.
func (m *mirror) CopyToHost(part []byte) (done func() bool) {
	ticket := m.worker.Add(gpu.CopyTask(m.inRing(part), gpu.PointerTo(m.OnDevice(part)), len(part)))
	return func() bool {
		turn := m.awaitTicket(ticket)
		m.failOutsideTurn(turn)
		return turn.Done
	}
}

// CopyToDevice implements transport.Mirror. A socket delivers a payload in many parts, which make one copy.
func (m *mirror) CopyToDevice(part []byte) {
	for i, earlier := range m.arrivals {
		if m.inRing(earlier)+gpu.Pointer(len(earlier)) == m.inRing(part) {
			m.arrivals[i] = m.ring.Bytes[m.ring.registration.Offset(earlier):][:len(earlier)+len(part)]
			return
		}
	}
	m.arrivals = append(m.arrivals, part)
}

// awaitArrivals returns a turn that is Done once the GPU has all that had arrived in the ring at the first call for this tick.
// The mirror may be nil.
func (m *mirror) awaitArrivals() engine.Turn {
	if m == nil {
		return engine.Turn{Done: true}
	}
	if m.copying == 0 {
		for _, part := range m.arrivals {
			m.copying = m.worker.Add(gpu.CopyTask(gpu.PointerTo(m.OnDevice(part)), m.inRing(part), len(part)))
		}
		m.arrivals = m.arrivals[:0]
	}
	turn := m.awaitTicket(m.copying)
	if turn.Done {
		m.copying = 0
	}
	return turn
}
