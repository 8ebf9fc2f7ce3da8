package monitor

import (
	"context"

	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/sys"
)

// Ranks that Shrink has left out must not repair the parent and go on too. But a program may also shrink to make
// a subgroup, and keep the parent. So the excluded are evicted when the parent fails or closes, and reinstated
// if those who shrank it begin another collective first. All ranks hear at once that the question is open.

// exclusion is the ranks that were left out after one collective. A later one replaces it, and one that reinstates them has no ranks.
type exclusion struct {
	After uint64 // the number of that collective
	Ranks member.Set
}

func (e *exclusion) merge(other *exclusion) {
	if other.After > e.After {
		*e = *other
	} else if other.After == e.After {
		e.Ranks = e.Ranks.Union(other.Ranks)
	}
}

// Exclude notes that this rank has gone on without some others.
func (m *Monitor) Exclude(ranks []int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if latest := m.History.Latest(); latest != m.excluded.After {
		m.excluded = exclusion{After: latest}
	}
	for _, rank := range ranks {
		m.excluded.Ranks = m.excluded.Ranks.With(rank)
	}
	m.state.Exclusion.merge(&m.excluded)
	m.awaitNextCall()
	m.settleExclusion(m.state.Failure != nil)
	m.changed()
	m.flush(flushLimit) // in case this process exits at once
}

// settleExclusion reinstates the ranks that this one has left out, or else evicts them if the communicator is over.
func (m *Monitor) settleExclusion(over bool) {
	switch latest := m.History.Latest(); {
	case m.excluded.Ranks == "":
	case latest > m.excluded.After:
		m.reinstate(latest)
	case over:
		m.machine.Exclude(sys.Uptime(), m.excluded.Ranks)
	}
}

// reinstate tells the ranks that this one has left out that it has begun a later collective with them. That is
// urgent, because they count themselves evicted if this rank dies before they hear it.
func (m *Monitor) reinstate(collective uint64) {
	m.excluded = exclusion{After: collective}
	m.state.Exclusion.merge(&m.excluded)
	m.changed()
}

// awaitReinstatement is for a rank that takes part in a repair. If it was left out and does not
// hear that it has been reinstated, it counts itself evicted.
func (m *Monitor) awaitReinstatement(ctx context.Context) {
	settled := func() bool { return !m.state.Exclusion.Ranks.Has(m.Rank) || m.machine.Evicted(m.Rank) }
	limited, cancel := context.WithTimeout(ctx, m.Limits.Suspicion)
	defer cancel()
	if !m.await(limited, settled) && ctx.Err() == nil {
		m.machine.Exclude(sys.Uptime(), member.Set("").With(m.Rank))
		m.afterEvent()
	}
}
