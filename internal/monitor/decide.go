package monitor

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// Creation is the number of the agreement that makes a communicator.
const Creation = 1

// ErrEvicted says that the other ranks go on without this one.
var ErrEvicted = errors.New("evicted")

func (m *Monitor) assembled() bool {
	_, decided := m.machine.Outcome(member.Agreement, Creation)
	return decided
}

// AgreeOnCreation has the ranks agree that all are ready, so that each gets the
// communicator or none does. It returns those that said they were detached.
//
// A rank that has voted yes cannot tell a later failure's outcome by itself. It
// waits for that as long as doubt, even beyond ctx; or, if that is 0, until ctx ends.
func (m *Monitor) AgreeOnCreation(ctx context.Context, detached bool, doubt time.Duration) (detachedRanks []int, notice *failure.Notice, inDoubt bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	failed := func() bool { return m.state.Failure != nil }
	settled := func() bool { return m.assembled() || m.machine.Doomed() }
	giveUp := func() {
		if failed() {
			return
		}
		absent := slices.DeleteFunc(m.absentFrom(member.Agreement), func(rank int) bool { return rank == m.Rank })
		notice := failure.GaveUp(ctx, m.Rank)
		notice.Absent = absent
		m.fail(notice)
	}
	if !m.await(ctx, func() bool { return failed() || m.acquainted() }) {
		giveUp()
	}
	if detached {
		m.state.Detached = m.state.Detached.With(m.Rank)
	}
	m.ready = true
	m.vote(member.Agreement, Creation, !failed(), "")
	if !m.await(ctx, func() bool { return settled() || failed() }) {
		giveUp()
	}
	if doubt > 0 {
		m.awaitFor(doubt, settled)
	} else {
		m.await(ctx, settled)
	}
	if outcome, _ := m.machine.Outcome(member.Agreement, Creation); !outcome.Yes {
		giveUp() // in case the cause has not come yet
		return nil, m.state.Failure, !settled()
	}
	m.spread(spreadLimit) // in case this process exits at once
	return slices.Collect(m.state.Detached.All()), nil, false
}

func (m *Monitor) vote(t member.Topic, number uint64, yes bool, accused member.Set) {
	m.machine.Vote(sys.Uptime(), t, number, yes, accused)
	m.note()
}

// Decide votes, unless this rank has already, and waits for the outcome. Its error is ErrEvicted or that of ctx.
func (m *Monitor) Decide(ctx context.Context, t member.Topic, number uint64, yes bool, accused member.Set) (outcome member.Outcome, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.departed(m.Rank) {
		return outcome, ErrEvicted
	}
	m.own().repairable.Store(true)
	m.updateLimit()
	if t == member.Repair {
		m.awaitPardon(ctx)
	}
	m.vote(t, number, yes, accused)
	if !m.await(ctx, func() (decided bool) {
		outcome, decided = m.machine.Outcome(t, number)
		return decided || m.machine.Evicted(m.Rank)
	}) {
		return outcome, ctx.Err()
	}
	if m.machine.Evicted(m.Rank) {
		return outcome, ErrEvicted
	}
	m.spread(spreadLimit) // in case this process exits at once, and leaves the rest too few
	return outcome, nil
}

// Absent returns the ranks for want of which a decision is still open.
func (m *Monitor) Absent(t member.Topic) []int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.absentFrom(t)
}

func (m *Monitor) absentFrom(t member.Topic) []int {
	if m.size() > member.Clique {
		m.rollCall(m.History.Latest(), StragglerQueryLimit) // votes go only towards the leader, but the answers bring them here
	}
	return m.machine.Absent(t)
}

// AwaitEviction reports true once this rank is evicted, or false once ctx ends.
func (m *Monitor) AwaitEviction(ctx context.Context) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.await(ctx, func() bool { return m.machine.Evicted(m.Rank) })
}
