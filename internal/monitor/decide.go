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

// Creation is the number of a communicator's first agreement, which decides whether it comes into being.
const Creation = 1

// ErrEvicted says that the other ranks go on without this one.
var ErrEvicted = errors.New("evicted")

// created reports whether the agreement on the creation has been made, whatever its outcome.
func (m *Monitor) created() bool {
	_, decided := m.machine.Outcome(member.Agreement, Creation)
	return decided
}

// AgreeOnCreation has the ranks agree that all are ready, so that each gets the communicator or none does.
// detached says that this rank could not map its host's shared memory. On success it returns all such ranks.
//
// A rank that has voted yes cannot tell by itself whether a later failure came in time to change the outcome. It waits
// for the outcome as long as doubtLimit, even beyond ctx, or until ctx ends if doubtLimit is 0. inDoubt says that it did not come.
func (m *Monitor) AgreeOnCreation(ctx context.Context, detached bool, doubtLimit time.Duration) (detachedRanks []int, notice *failure.Notice, inDoubt bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	failed := func() bool { return m.state.Failure != nil }
	settled := func() bool { return m.created() || m.machine.Vetoed() }
	if !m.await(ctx, func() bool { return failed() || m.inContact() }) {
		m.giveUpCreation(ctx)
	}
	if detached {
		m.state.Detached = m.state.Detached.With(m.Rank)
	}
	m.voted = true
	m.vote(member.Agreement, Creation, !failed(), "")
	if !m.await(ctx, func() bool { return settled() || failed() }) {
		m.giveUpCreation(ctx)
	}
	if doubtLimit > 0 {
		m.awaitFor(doubtLimit, settled)
	} else {
		m.await(ctx, settled)
	}
	if outcome, _ := m.machine.Outcome(member.Agreement, Creation); !outcome.Yes {
		m.giveUpCreation(ctx) // in case the cause has not come yet
		return nil, m.state.Failure, !settled()
	}
	m.flush(flushLimit) // in case this process exits at once
	return slices.Collect(m.state.Detached.All()), nil, false
}

// inContact reports whether this rank has verified the addresses that it is to verify, and would see any neighbour die.
func (m *Monitor) inContact() bool {
	for _, n := range m.neighbours {
		if n.awaitsDial() {
			return false
		}
	}
	return m.machine.HasAllLifelines()
}

// giveUpCreation fails the communicator because ctx has ended, unless it has failed already.
func (m *Monitor) giveUpCreation(ctx context.Context) {
	if m.state.Failure != nil {
		return
	}
	absent := slices.DeleteFunc(m.absentFrom(member.Agreement), func(rank int) bool { return rank == m.Rank })
	notice := failure.GaveUp(ctx, m.Rank)
	notice.Absent = absent
	m.fail(notice)
}

func (m *Monitor) vote(t member.Topic, number uint64, yes bool, accused member.Set) {
	m.machine.Vote(sys.Uptime(), t, number, yes, accused)
	m.afterEvent()
}

// Decide votes, unless this rank has already, and waits for the outcome. Its error is ErrEvicted or that of ctx.
func (m *Monitor) Decide(ctx context.Context, t member.Topic, number uint64, yes bool, accused member.Set) (outcome member.Outcome, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.departed(m.Rank) {
		return outcome, ErrEvicted
	}
	m.own().markRepairable()
	m.updateLimit()
	if t == member.Repair {
		m.awaitReinstatement(ctx)
	} else if m.excluded.Ranks != "" && m.state.Failure == nil {
		m.reinstate(m.excluded.After + 1) // an Agree is a collective, and the news travels with its vote
	}
	m.vote(t, number, yes, accused)
	ended := m.await(ctx, func() (decided bool) {
		outcome, decided = m.machine.Outcome(t, number)
		return decided || m.machine.Evicted(m.Rank)
	})
	if ended && t == member.Repair {
		m.awaitReinstatement(ctx) // the news of an exclusion may have come during the vote
	}
	switch {
	case !ended:
		return outcome, ctx.Err()
	case m.machine.Evicted(m.Rank):
		return outcome, ErrEvicted
	}
	m.flush(flushLimit) // in case this process exits at once, and leaves the rest too few
	return outcome, nil
}

// Absent returns the ranks for want of which a decision is still open.
func (m *Monitor) Absent(t member.Topic) []int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.absentFrom(t)
}

// Remaining returns how many ranks have neither closed nor died.
func (m *Monitor) Remaining() (count int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for rank := range m.size() {
		if !m.machine.Gone(rank) {
			count++
		}
	}
	return count
}

func (m *Monitor) absentFrom(t member.Topic) []int {
	if m.size() > member.Clique {
		// Votes go only towards the leader, but the answers to a query bring them here.
		m.stragglers(m.History.Latest(), StragglerQueryLimit)
	}
	return m.machine.Absent(t)
}

// AwaitEviction reports true once this rank is evicted, or false once ctx ends.
func (m *Monitor) AwaitEviction(ctx context.Context) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.await(ctx, func() bool { return m.machine.Evicted(m.Rank) })
}
