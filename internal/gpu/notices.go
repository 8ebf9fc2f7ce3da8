package gpu

import (
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/failure"
)

// notices is one rank's part of its host's shared memory.
type notices struct {
	// The gate of this rank's kernels, which may touch any rank's buffers.
	closed  atomic.Uint32          // written by any rank that takes its buffers back
	running [tickets]atomic.Uint32 // written by this rank's GPU

	// This rank's allocations that have been freed, as a ring. Written by its janitor.
	frees atomic.Uint64
	freed [256]atomic.Uint64
	left  atomic.Bool // it has closed, and will announce no more
}

func (n *notices) gate() []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(n)), unsafe.Offsetof(n.frees))
}

func (n *notices) busy() bool {
	for i := range n.running {
		if n.running[i].Load() != 0 {
			return true
		}
	}
	return false
}

// withdraw returns once no kernel of this communicator touches a buffer. It needs nothing from the other
// processes: a GPU finishes what it has begun even if its process is stopped, and begins nothing past a closed gate.
func (m *Member) withdraw() {
	for _, p := range m.peers {
		if p.notices != nil {
			p.notices.closed.Store(1)
		}
	}
	// The word stays set if a kernel was torn down with its process, which does not take long.
	began, why := time.Now(), m.Failure()
	for i, p := range m.peers {
		limit := max(m.Silence, time.Second)
		if why != nil && why.Cause == failure.Died && why.Rank == m.Host[i] {
			limit = time.Second
		}
		for p.notices != nil && !m.withdrawn && p.notices.busy() {
			if time.Sleep(time.Millisecond); time.Since(began) > limit {
				m.Log.Warn("tutti: taking a kernel that has not ended for dead", "rank", m.Rank, "launched_by", m.Host[i])
				break
			}
		}
	}
	m.withdrawn = true
}

// sweep announces this rank's allocations that have been freed, and lets go of peers' that have.
func (m *Member) sweep(freed []uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed || m.own.notices == nil {
		return
	}
	for own, i := m.own.notices, 0; i < len(freed); i++ {
		own.freed[own.frees.Load()%uint64(len(own.freed))].Store(freed[i])
		own.frees.Add(1)
	}
	for _, p := range m.peers {
		ring, first := uint64(len(p.notices.freed)), p.freesSeen
		for last := p.notices.frees.Load(); p.freesSeen < last; p.freesSeen++ {
			p.forget(p.notices.freed[p.freesSeen%ring].Load())
		}
		if p.notices.frees.Load()-first >= ring || p.notices.left.Load() || m.Failure() != nil { // some were missed, or will be
			p.forgetAll()
		}
	}
}
