package monitor

import (
	"context"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/member"
)

// Until the ranks of a child communicator have met, they have no monitor of their own. So only the parent's can tell them that a rank will never come.

// ChildConditions is what must hold for the ranks of a child to meet.
type ChildConditions struct {
	Members []int  // the parent's ranks that must come
	Child   uint64 // tells this child, and this attempt to make it, from all others
	Healthy bool   // the parent must not fail, because that may keep a member from coming
	Repair  uint64 // unless it is 0, no rank must move on from the repair with this number
}

// shortage is the latest report of a rank that lacks the file descriptors to make a child. It goes
// by way of the parent, because the rank may be unable to reach the child's rendezvous.
type shortage struct {
	Number uint64 // counts the reports
	Child  uint64 // as in ChildConditions
	Rank   int
	Detail string // empty if the report has been withdrawn
}

// ReportShortage tells the ranks that are making a child that this one is out of descriptors.
func (m *Monitor) ReportShortage(child uint64, cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state.Shortage = shortage{Number: m.state.Shortage.Number + 1, Child: child, Rank: m.Rank, Detail: cause.Error()}
	m.changed()
	m.flush(flushLimit)
}

// ForgetShortage withdraws the latest report, once a child has been made after all.
func (m *Monitor) ForgetShortage() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.state.Shortage.Detail != "" {
		m.state.Shortage = shortage{Number: m.state.Shortage.Number + 1}
		m.changed()
	}
}

// ShortageOf returns the notice of a rank that lacked the descriptors to make a child, or nil.
func (m *Monitor) ShortageOf(child uint64) *failure.Notice {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.shortageOf(child)
}

func (m *Monitor) shortageOf(child uint64) *failure.Notice {
	if s := &m.state.Shortage; s.Detail != "" && s.Child == child {
		return &failure.Notice{Cause: failure.OutOfDescriptors, Rank: s.Rank, Detail: s.Detail}
	}
	return nil
}

// AwaitAbortReason returns why the ranks will never all meet, or nil once ctx ends.
func (m *Monitor) AwaitAbortReason(ctx context.Context, r ChildConditions) (notice *failure.Notice) {
	m.mu.Lock()
	defer m.mu.Unlock()
	began := time.Now()
	defer time.AfterFunc(m.Limits.Suspicion, m.scheduleTick).Stop() // no other event may come to end the wait below
	m.await(ctx, func() bool {
		// A rank that was silent before may be just coming back.
		notice = m.abortReason(r, time.Since(began) > m.Limits.Suspicion)
		return notice != nil
	})
	return notice
}

// abortReason returns which condition no longer holds, or nil if all do.
func (m *Monitor) abortReason(r ChildConditions, silenceCounts bool) *failure.Notice {
	if notice := m.shortageOf(r.Child); notice != nil {
		return notice
	}
	known := m.state.Failure
	if r.Healthy && known != nil {
		return known
	}
	if r.Repair > 0 && m.machine.Beyond(member.Repair, r.Repair) {
		return &failure.Notice{Cause: failure.Repairing, Rank: m.Rank}
	}
	// Ranks may close because another has died or is silent, so that is looked for first.
	closed := slices.IndexFunc(r.Members, m.departed)
	for _, rank := range r.Members {
		notice := &failure.Notice{Rank: rank}
		named := known != nil && known.Rank == rank
		switch {
		case m.departed(rank):
			continue
		case m.machine.Gone(rank):
			notice.Cause = failure.Died
		case r.Repair > 0 && m.machine.Evicted(rank), r.Repair == 0 && m.machine.Repairing(rank) && !m.machine.Repairing(m.Rank):
			notice.Cause = failure.Repairing
		case (silenceCounts || closed >= 0) && m.machine.Unresponsive(rank), closed >= 0 && named && known.Cause == failure.Silent:
			notice.Cause = failure.Silent
		default:
			continue
		}
		if named && known.Cause == notice.Cause {
			return known // which has the detail
		}
		return notice
	}
	if closed < 0 {
		return nil
	}
	if known != nil && known.Rank == r.Members[closed] && known.Cause == failure.Closed {
		return known
	}
	return &failure.Notice{Cause: failure.Closed, Rank: r.Members[closed]}
}
