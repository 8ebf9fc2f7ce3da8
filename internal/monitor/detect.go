package monitor

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/liveness"
	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// This file passes what package liveness sees of a neighbour to the machine. It warns of a neighbour that is
// suspected, and fails the communicator if one has died, is silent or cannot be reached.

// contact is a neighbour's state for that.
type contact struct {
	watched    bool
	dialing    liveness.Dialing // the most urgent that has been asked for
	dialsFirst bool             // as the machine says
	retired    bool
	suspected  bool

	holdsUpCreation time.Duration // for how long this rank has been unable to vote for want of contact with it
	// refusedAt is when the port of a rank that has never been heard first refused. The rank's
	// own neighbours know whether it closed or died, and their word may be on its way.
	refusedAt time.Time
}

// vanishedWait is how long to wait for that word, before operations take the rank as closed.
const vanishedWait = time.Second

// updateWatched keeps package liveness in step with the ranks that the machine watches.
func (m *Monitor) updateWatched() {
	for rank := range m.machine.Watched() {
		n := m.neighbour(rank)
		if !n.watched {
			n.dialsFirst = m.machine.DialsFirst(rank)
		}
		dialing := m.dialingFor(n)
		if m.departed(m.Rank) || n.watched && n.dialing >= dialing {
			continue
		}
		n.watched, n.dialing = true, dialing
		m.Endpoint.Watch(rank, dialing)
		m.observe(n)
	}
	for _, n := range m.neighbours {
		if !n.retired && (m.machine.Gone(n.rank) || m.departed(m.Rank)) {
			n.watched, n.retired = false, true
			m.Endpoint.Retire(n.rank)
			m.endSuspicion(n)
		}
	}
}

// dialingFor says how soon to dial a watched rank. Creation is the time to find an address that does not work. At the end
// of a large job, each rank that takes another's place soon leaves too, so it is dialed late unless a decision needs it.
func (m *Monitor) dialingFor(n *neighbour) liveness.Dialing {
	urgent := !m.created() || m.size() <= member.Clique || m.machine.Deciding()
	switch {
	case !urgent || !n.dialsFirst:
		return liveness.DialLater
	case m.created():
		return liveness.DialNow
	}
	return liveness.DialToVerify
}

// Changed implements liveness.Handler.
func (h *handler) Changed(rank int) {
	m := (*Monitor)(h)
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed() {
		return
	}
	n := m.neighbour(rank)
	m.updateLimit()
	m.observe(n)
	m.judge(n)
	m.afterEvent()
}

// observe gives the machine a neighbour's present status, and fails the communicator if that shows a death.
func (m *Monitor) observe(n *neighbour) {
	wasGone, named := m.machine.Gone(n.rank), n.status.Own
	n.status = m.Endpoint.Status(n.rank)
	s := &n.status
	m.machine.Observe(sys.Uptime(), n.rank, member.Contact{
		Quiet: s.Quiet, Refused: s.Refusal != nil, Own: member.Lifeline(s.Own), Theirs: member.Lifeline(s.Theirs), Ended: s.Ended,
	})
	if s.Own != named && s.Own.Number != 0 {
		m.send(n) // a lifeline counts only once a message has named it
	}
	switch {
	case wasGone || s.Refusal == nil:
	case m.machine.SawDie(n.rank):
		m.fail(&failure.Notice{Cause: failure.Died, Rank: n.rank, Detail: fmt.Sprintf("rank %d saw its process end", m.Rank)})
	case !m.voted:
		// A firewall can forge a refusal, so by itself it ends no job that runs. But there may be no
		// lifeline yet, and this rank will now vote no, so that nobody gets the communicator.
		m.fail(&failure.Notice{Cause: failure.Died, Rank: n.rank, Detail: s.Refusal.Error()})
	case !s.Heard && n.refusedAt.IsZero():
		n.refusedAt = time.Now()
	}
}

// judge warns of a watched rank that has been out of touch for a while, and fails the communicator if it has been for too long.
func (m *Monitor) judge(n *neighbour) {
	if !n.watched || m.machine.Gone(n.rank) || m.state.Vanished.Has(n.rank) {
		return
	}
	s := &n.status
	if !s.Heard && !n.refusedAt.IsZero() {
		m.noteIfVanished(n)
		return
	}
	blame := func(cause failure.Cause, format string, args ...any) {
		m.fail(&failure.Notice{Cause: cause, Rank: n.rank, Detail: fmt.Sprintf(format, args...)})
	}
	silent := m.machine.Silent(n.rank)
	switch {
	case m.machine.HungUp(n.rank) && s.Quiet > m.Limits.Suspicion:
		// Its host has gone too, or a proxy stands in for its port. That is enough to give up on, though not to vote it out.
		blame(failure.Died, "it ended its connection to rank %d, and its port does not answer", m.Rank)
	case s.DialErr != nil && (n.holdsUpCreation > m.machine.Silence+m.interval || silent && !s.Heard):
		blame(failure.Unreachable, "rank %d %v", m.Rank, s.DialErr)
	case silent:
		blame(failure.Silent, "rank %d heard nothing from it for %v", m.Rank, m.limit())
	case max(s.Quiet, n.holdsUpCreation) > m.Limits.Suspicion && m.limit() > m.Limits.Suspicion:
		m.suspect(n)
	case s.Quiet <= m.Limits.Suspicion:
		if m.endSuspicion(n) {
			m.warn("tutti: a suspected rank has been heard again", n.rank)
		}
	}
}

// noteIfVanished takes a rank that was never heard as closed, once it has refused connections for long enough.
func (m *Monitor) noteIfVanished(n *neighbour) {
	vanished := time.Since(n.refusedAt) > vanishedWait
	if !m.sameNetwork(n.rank) {
		vanished = m.machine.Silent(n.rank) // or else a firewall's refusals would end the job before the silence limit
	}
	if vanished {
		m.state.Vanished = m.state.Vanished.With(n.rank)
		m.changed()
	}
}

// awaitsDial reports whether this rank has yet to reach a neighbour whose address it is to verify.
func (n *neighbour) awaitsDial() bool {
	return n.watched && n.dialing == liveness.DialToVerify && !n.status.Verified
}

// timeCreation is called at each tick, and counts how long the creation has waited for this rank's dials to a neighbour.
func (m *Monitor) timeCreation(n *neighbour) {
	lacksLifeline := n.status.Own.Number == 0 || n.status.Theirs.Number == 0
	if n.awaitsDial() || !m.voted && lacksLifeline && n.status.DialErr != nil {
		n.holdsUpCreation += m.interval
	} else {
		n.holdsUpCreation = 0
	}
}

// suspect logs one warning for the rank's process, and tells all ranks that some rank is suspected.
func (m *Monitor) suspect(n *neighbour) {
	if !n.suspected && m.Endpoint.SetSuspected(n.rank, true) {
		details := []any{"silent_for", m.Limits.Suspicion, "fails_after", m.limit()}
		if n.status.DialErr != nil {
			details = append(details, "error", n.status.DialErr)
		}
		m.warn("tutti: a rank is suspected: it is paused or cut off", n.rank, details...)
	}
	n.suspected = true
	if m.CalmFor() >= time.Second && m.state.Failure == nil {
		m.state.Suspicions++
		m.suspicionAt.Store(int64(sys.Uptime()))
		m.changed()
	}
}

// endSuspicion reports whether this was the last communicator to suspect the rank's process.
func (m *Monitor) endSuspicion(n *neighbour) bool {
	wasSuspected := n.suspected
	n.suspected = false
	return wasSuspected && m.Endpoint.SetSuspected(n.rank, false)
}

// warn logs on another goroutine, because a log's handler may block, and the connections of all communicators must not.
func (m *Monitor) warn(message string, suspect int, details ...any) {
	details = append([]any{"suspect", suspect, "host", m.Peers[suspect].Name, "rank", m.Rank}, details...)
	m.background.Go(func() { m.Log.Warn(message, details...) })
}

// CalmFor returns for how long no rank is known to have suspected another. A link that has
// been broken all that time is not waiting for a pause or an outage to end. It takes no lock.
func (m *Monitor) CalmFor() time.Duration {
	if at := m.suspicionAt.Load(); at != 0 {
		return sys.Uptime() - time.Duration(at)
	}
	return math.MaxInt64
}

// Suspect is a neighbour that has been silent for long enough to warn of.
type Suspect struct {
	Rank   int
	Silent time.Duration
}

// Suspects returns the neighbours that this rank suspects, in order.
func (m *Monitor) Suspects() (all []Suspect) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, n := range m.neighbours {
		if n.suspected {
			all = append(all, Suspect{n.rank, max(n.status.Quiet, n.holdsUpCreation)})
		}
	}
	slices.SortFunc(all, func(a, b Suspect) int { return a.Rank - b.Rank })
	return all
}
