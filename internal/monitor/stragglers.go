package monitor

import (
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/member"
)

// StragglerQueryLimit is how long a rank that gives up waits for the others to say whether they have arrived.
const StragglerQueryLimit = 500 * time.Millisecond

// stragglerQuery asks all ranks whether they have reached a collective. Each answers by adding itself to the sets.
type stragglerQuery struct {
	Number            uint64 // counts the queries, from 1
	Seq               uint64 // the number of the collective
	Answered, Arrived member.Set
}

// merge keeps the later query. Of two that began at once it keeps the one about
// the earlier collective, since the ranks that are missing there hold up both.
func (q *stragglerQuery) merge(other *stragglerQuery) {
	if other.Number > q.Number || other.Number == q.Number && other.Seq < q.Seq {
		if other.Seq != q.Seq {
			q.Arrived = ""
		}
		q.Number, q.Seq, q.Answered = other.Number, other.Seq, ""
	}
	if other.Seq != q.Seq {
		return
	}
	q.Arrived = q.Arrived.Union(other.Arrived)
	if other.Number == q.Number {
		q.Answered = q.Answered.Union(other.Answered)
	}
}

// queryResults is what this rank has seen of the queries.
type queryResults struct {
	over      bool  // the latest query has all its answers, or this rank has stopped waiting for them
	completed int   // how many queries have had all their answers
	absent    []int // the result of the last of those
}

func (m *Monitor) queryIsOpen() bool { return m.state.Query.Number > 0 && !m.queries.over }

// answerQuery adds this rank's answer to a new query, and notes when all ranks have answered.
func (m *Monitor) answerQuery() {
	q := &m.state.Query
	if q.Number > 0 && !q.Answered.Has(m.Rank) {
		q.Answered = q.Answered.With(m.Rank)
		if m.History.Latest() >= q.Seq {
			q.Arrived = q.Arrived.With(m.Rank)
		}
		m.queries.over = false
	}
	if m.queryIsOpen() && q.Answered.Union(m.machine.Left()).Union(m.state.Vanished).Count() >= m.size() {
		m.queries.over = true
		m.queries.completed++
		m.queries.absent = slices.Collect(q.Arrived.Outside(m.size()))
	}
}

// Stragglers returns the ranks that have not reached a collective, or do not say so within limit.
func (m *Monitor) Stragglers(seq uint64, limit time.Duration) []int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.stragglers(seq, limit)
}

func (m *Monitor) stragglers(seq uint64, limit time.Duration) []int {
	q, completed := &m.state.Query, m.queries.completed
	if !m.queryIsOpen() || q.Seq != seq {
		q.merge(&stragglerQuery{Number: q.Number + 1, Seq: seq})
		m.changed()
	}
	if m.awaitFor(limit, func() bool { return m.queries.completed > completed }) {
		return slices.Clone(m.queries.absent)
	}
	m.queries.over = true // so that the next call asks afresh
	return slices.Collect(q.Arrived.Outside(m.size()))
}
