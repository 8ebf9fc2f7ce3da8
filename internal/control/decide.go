package control

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// Assembly is the number of the agreement that makes a communicator.
const Assembly = 1

// ErrEvicted says that the other ranks go on without this one.
var ErrEvicted = errors.New("evicted")

func (m *Monitor) assembled() bool {
	_, decided := m.machine.Outcome(member.Agreement, Assembly)
	return decided
}

// Assemble has the ranks agree that all are ready, so that each gets the
// communicator or none does. It returns those that said they were detached.
//
// A rank that has voted yes cannot tell a later failure's outcome by itself. It
// waits for that as long as doubt, even beyond ctx; or, if that is 0, until ctx ends.
func (m *Monitor) Assemble(ctx context.Context, detached bool, doubt time.Duration) ([]int, *Refusal) {
	m.mu.Lock()
	defer m.mu.Unlock()
	failed := func() bool { return m.state.Failure != nil }
	settled := func() bool { return m.assembled() || m.machine.Doomed() }
	giveUp := func() {
		if failed() {
			return
		}
		absent := slices.DeleteFunc(m.absentFrom(member.Agreement), func(rank int) bool { return rank == m.Rank })
		m.fail(&failure.Notice{Cause: failure.CauseOf(ctx.Err()), Rank: m.Rank, Absent: absent})
	}
	if !m.await(ctx, func() bool { return failed() || m.acquainted() }) {
		giveUp()
	}
	if detached {
		m.state.Detached = m.state.Detached.With(m.Rank)
	}
	m.vote(member.Agreement, Assembly, !failed(), "")
	if !m.await(ctx, func() bool { return settled() || failed() }) {
		giveUp()
	}
	if doubt > 0 {
		m.awaitFor(doubt, settled)
	} else {
		m.await(ctx, settled)
	}
	if outcome, _ := m.machine.Outcome(member.Agreement, Assembly); !outcome.Yes {
		giveUp() // in case the cause has not come yet
		return nil, &Refusal{Notice: m.state.Failure, InDoubt: !settled()}
	}
	m.spread(spreadLimit) // in case this process exits at once
	return slices.Collect(m.state.Detached.All()), nil
}

func (m *Monitor) vote(t member.Topic, number uint64, yes bool, accused member.Set) {
	m.machine.Vote(sys.Uptime(), t, number, yes, accused)
	m.note()
}

// Decide votes, unless this rank has already, and waits for the outcome. Its error is ErrEvicted or that of ctx.
func (m *Monitor) Decide(ctx context.Context, t member.Topic, number uint64, yes bool, accused member.Set) (outcome member.Outcome, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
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
		m.rollCall(m.Ledger.Latest(), RollCallLimit) // votes go only towards the leader, but the answers bring them here
	}
	return m.machine.Absent(t)
}

// AwaitEviction reports true once this rank is evicted, or false once ctx ends.
func (m *Monitor) AwaitEviction(ctx context.Context) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.await(ctx, func() bool { return m.machine.Evicted(m.Rank) })
}

// Reliance is what ranks count on while they meet to make a child of this communicator.
type Reliance struct {
	Members []int  // each of whom will come
	Healthy bool   // the communicator does not fail, which may keep one from coming
	Repair  uint64 // no rank moves on from this repair, if it is one
}

// AwaitLetdown returns why the ranks will never all meet, or nil once ctx ends.
func (m *Monitor) AwaitLetdown(ctx context.Context, r Reliance) (notice *failure.Notice) {
	m.mu.Lock()
	defer m.mu.Unlock()
	began := time.Now()
	m.await(ctx, func() bool {
		// A rank that was silent before may be just coming back.
		notice = m.letdown(r, time.Since(began) > m.silence)
		return notice != nil
	})
	return notice
}

func (m *Monitor) letdown(r Reliance, silenceCounts bool) *failure.Notice {
	known := m.state.Failure
	if r.Healthy && known != nil {
		return known
	}
	if r.Repair > 0 && m.machine.Beyond(member.Repair, r.Repair) {
		return &failure.Notice{Cause: failure.Repairing, Rank: m.Rank}
	}
	// Ranks may close because of another's fate, so that comes first.
	closed := slices.IndexFunc(r.Members, m.departed)
	for _, rank := range r.Members {
		notice := &failure.Notice{Rank: rank}
		named := known != nil && known.Rank == rank
		switch {
		case m.departed(rank):
			continue
		case m.machine.Gone(rank):
			notice.Cause = failure.Died
		case r.Repair == 0 && m.machine.Repairing(rank) && !m.machine.Repairing(m.Rank):
			notice.Cause = failure.Repairing
		case (silenceCounts || closed >= 0) && m.machine.Lost(rank), closed >= 0 && named && known.Cause == failure.Silent:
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
