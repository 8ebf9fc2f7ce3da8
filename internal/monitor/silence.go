package monitor

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
)

// This file chooses the silence limit. It is long, unless the job has shown that it can repair itself.
// A job shows that when any rank calls Agree or Repair, on this communicator or on one that it was made from.

// ancestor is what a communicator's descendants know of it. Its own Monitor writes it.
type ancestor struct {
	repairable     context.Context // ends when the communicator turns out to be repairable
	markRepairable context.CancelFunc
	closed         atomic.Bool
}

func (a *ancestor) isRepairable() bool { return a.repairable.Err() != nil }

// inherit sets the ancestry, and asks for a tick when an ancestor turns out to be repairable.
func (m *Monitor) inherit(parent *Monitor) {
	if parent != nil {
		// An ancestor that can no longer turn out to be repairable is left out, so that the list stays short.
		m.ancestry = slices.DeleteFunc(slices.Clone(parent.ancestry), func(a *ancestor) bool { return a.closed.Load() && !a.isRepairable() })
	}
	for _, a := range m.ancestry {
		if a.isRepairable() {
			m.ancestry = []*ancestor{a} // the others can add nothing
			break
		}
		stop := context.AfterFunc(a.repairable, m.scheduleTick)
		context.AfterFunc(m.ctx, func() { stop() })
	}
	own := new(ancestor)
	own.repairable, own.markRepairable = context.WithCancel(context.Background())
	m.ancestry = append(m.ancestry, own)
}

// own is this communicator's place in its ancestry.
func (m *Monitor) own() *ancestor { return m.ancestry[len(m.ancestry)-1] }

// Repairable reports whether the job is known to be able to repair itself. It takes no lock.
func (m *Monitor) Repairable() bool { return slices.ContainsFunc(m.ancestry, (*ancestor).isRepairable) }

// SilenceLimit returns the limit in effect. It takes no lock.
func (m *Monitor) SilenceLimit() time.Duration {
	if m.Repairable() {
		return m.Limits.Repairable
	}
	return m.Limits.Silence
}

// updateLimit gives the machine the limit in effect, and tells the other ranks when the job turns out to be repairable.
func (m *Monitor) updateLimit() {
	if !m.state.Repairable && m.Repairable() {
		m.state.Repairable = true
		m.changed()
	}
	if m.state.Repairable {
		m.own().markRepairable()
	}
	m.machine.Silence = m.SilenceLimit()
	if m.betweenHosts {
		m.machine.Silence += socket.Grace(m.machine.Silence)
	}
	// If the creation has failed there is no job to keep alive, and the ranks only need to agree on that.
	if m.state.Failure != nil && !m.created() {
		m.machine.Silence = m.Limits.Suspicion
	}
}

// limit returns the machine's silence limit as the user knows it, without the grace that is added between hosts.
func (m *Monitor) limit() time.Duration { return min(m.machine.Silence, m.SilenceLimit()) }
