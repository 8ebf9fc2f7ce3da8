package monitor

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// ancestor is what a communicator's descendants know of it. Its own Monitor writes it.
type ancestor struct{ repairable, closed atomic.Bool }

// ancestorsOfChild leaves out the communicators that can no longer turn out to be repairable, so that the list stays short.
func (m *Monitor) ancestorsOfChild() []*ancestor {
	return slices.DeleteFunc(slices.Clone(m.ancestry), func(a *ancestor) bool { return a.closed.Load() && !a.repairable.Load() })
}

// own is this communicator's place in its ancestry.
func (m *Monitor) own() *ancestor { return m.ancestry[len(m.ancestry)-1] }

// Repairable reports whether any rank is known to have called Agree or Repair, on this communicator or an ancestor. It takes no lock.
func (m *Monitor) Repairable() bool {
	return slices.ContainsFunc(m.ancestry, func(a *ancestor) bool { return a.repairable.Load() })
}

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
		m.own().repairable.Store(true)
	}
	m.machine.Silence = m.SilenceLimit()
	if m.betweenHosts {
		m.machine.Silence += socket.Grace(m.machine.Silence)
	}
	// The making of this communicator has failed, so there is no job to keep alive, and the ranks only need to agree on that.
	if m.state.Failure != nil && !m.assembled() {
		m.machine.Silence = m.Limits.Suspicion
	}
}

// limit is the machine's without its grace, as the user knows it.
func (m *Monitor) limit() time.Duration { return min(m.machine.Silence, m.SilenceLimit()) }

// judge warns of a watched rank that has been out of touch for a while, and fails the communicator if it has been for too long.
func (m *Monitor) judge(rank int) {
	w, quiet := m.watcher(rank), m.machine.QuietFor(rank)
	dialErr := cmp.Or(w.dialErr, w.lifeline.dialErr)
	if m.owesDial(rank) {
		w.owedFor += m.interval
	} else {
		w.owedFor = 0
	}
	switch {
	case m.machine.HungUp(rank) && quiet > m.Limits.Suspicion:
		// Its host has gone too, or a proxy stands in for its port. That is enough to give up on, though not to vote it out.
		m.fail(&failure.Notice{Cause: failure.Died, Rank: rank, Detail: fmt.Sprintf("it ended its connection to rank %d, and its port does not answer", m.Rank)})
	case dialErr != nil && (w.owedFor > m.machine.Silence+m.interval || m.machine.Quiet(rank) && !w.heard):
		m.fail(&failure.Notice{Cause: failure.Unreachable, Rank: rank, Detail: fmt.Sprintf("rank %d %v", m.Rank, dialErr)})
	case m.machine.Quiet(rank):
		m.fail(&failure.Notice{Cause: failure.Silent, Rank: rank, Detail: fmt.Sprintf("rank %d heard nothing from it for %v", m.Rank, m.limit())})
	case max(quiet, w.owedFor) > m.Limits.Suspicion && m.limit() > m.Limits.Suspicion:
		m.suspect(rank, dialErr)
		m.reportTrouble()
	case quiet <= m.Limits.Suspicion:
		m.clear(rank, "tutti: a suspected rank has been heard again")
	}
}

// reportTrouble tells all ranks that some rank is suspected, since only its neighbours can see that.
func (m *Monitor) reportTrouble() {
	if m.CalmFor() >= time.Second && m.state.Failure == nil {
		m.state.Troubles++
		m.troubledAt.Store(int64(sys.Uptime()))
		m.changed()
	}
}

// CalmFor returns for how long no rank is known to have suspected another. A link that has
// been broken all that time is not waiting for a pause or an outage to end. It takes no lock.
func (m *Monitor) CalmFor() time.Duration {
	if at := m.troubledAt.Load(); at != 0 {
		return sys.Uptime() - time.Duration(at)
	}
	return math.MaxInt64
}

// suspects counts the communicators of this process that suspect each other process, so that a pause gets one warning.
var suspects = struct {
	sync.Mutex
	counts map[wire.Incarnation]int
}{counts: make(map[wire.Incarnation]int)}

// countSuspicion changes the count of a process, and returns it.
func countSuspicion(of wire.Incarnation, change int) int {
	suspects.Lock()
	defer suspects.Unlock()
	count := suspects.counts[of] + change
	suspects.counts[of] = count
	if count == 0 {
		delete(suspects.counts, of)
	}
	return count
}

func (m *Monitor) suspect(rank int, dialErr error) {
	w := m.watcher(rank)
	if w.suspected {
		return
	}
	w.suspected = true
	if countSuspicion(m.Peers[rank].Incarnation, 1) > 1 {
		return
	}
	details := []any{"silent_for", m.Limits.Suspicion, "fails_after", m.limit()}
	if dialErr != nil {
		details = append(details, "error", dialErr)
	}
	m.warn("tutti: a rank is suspected: it is paused or cut off", rank, details...)
}

// clear ends the suspicion of a rank, with a message unless that is empty.
func (m *Monitor) clear(rank int, message string) {
	w := m.watcher(rank)
	if !w.suspected {
		return
	}
	w.suspected = false
	if countSuspicion(m.Peers[rank].Incarnation, -1) == 0 && message != "" {
		m.warn(message, rank)
	}
}

// warn leaves the work to another goroutine, since a handler may block, and heartbeats must not.
func (m *Monitor) warn(message string, suspect int, details ...any) {
	details = append([]any{"suspect", suspect, "host", m.Peers[suspect].Name, "rank", m.Rank}, details...)
	m.running.Go(func() { m.Log.Warn(message, details...) })
}

// Suspect is a neighbour that has been silent for long enough to warn of.
type Suspect struct {
	Rank   int
	Silent time.Duration
}

// Suspects returns those of this rank, in order.
func (m *Monitor) Suspects() (all []Suspect) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for rank := range m.machine.Watched() {
		if w := m.watcher(rank); w.suspected {
			all = append(all, Suspect{rank, max(m.machine.QuietFor(rank), w.owedFor)})
		}
	}
	slices.SortFunc(all, func(a, b Suspect) int { return a.Rank - b.Rank })
	return all
}
