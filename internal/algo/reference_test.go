package algo

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/operation"
)

// This file says what each collective must leave in its destinations. Most of that follows from the kind's buffer roles.

// checkResults checks every rank's result after the checker has run.
func (t trial) checkResults(c *checker) {
	for _, r := range c.ranks {
		if t.call.Kind == operation.Barrier {
			must(!slices.Contains(r.clock, 0), "rank %d leaves the barrier early", r.rank)
		}
		if t.call.Kind.Reduces() {
			t.checkReduced(r)
			continue
		}
		for at, cell := range r.dst {
			must(cell.value == inputSymbol(t.sourceOf(r, at)), "rank %d has the wrong element %d", r.rank, at)
		}
	}
}

// sourceOf returns the rank and the position in its source from which element at of r's destination comes.
// A reduction takes the same position from every rank.
func (t trial) sourceOf(r *checkedRank, at int) (from, position int) {
	from, position = int(t.call.Root), at
	if dstRole, _ := t.roles(r.rank); dstRole == operation.Blocked {
		next, _ := slices.BinarySearch(r.dstStarts, at+1)
		from = next - 1
		position = at - r.dstStarts[from]
	}
	if _, srcRole := t.roles(from); srcRole == operation.Blocked {
		position += r.ranks[from].srcStarts[r.rank]
	}
	return from, position
}

// checkReduced checks which inputs r's result combines, in what order, and with how many roundings.
func (t trial) checkReduced(r *checkedRank) {
	inputs := len(r.ranks)
	var rankOrder uint64
	for rank := range inputs {
		rankOrder = operation.Mix(rankOrder, uint64(rank))
	}
	// A narrow float may be rounded once within a host, and once for each level between hosts.
	hosts := len(t.topology.Hosts)
	levels := min(t.topology.MaxLocalRanks()-1, 1) + min(hosts-1, 1) + (hosts-1)/wideRadix

	for at, cell := range r.dst {
		got := cell.value
		_, position := t.sourceOf(r, at)
		must(got.count == inputs && got.position == position,
			"element %d of rank %d combines %d ranks' element %d", at, r.rank, got.count, got.position)
		must(t.call.Kind != operation.AllReduce || got == r.ranks[0].dst[at].value, "ranks 0 and %d get different bits", r.rank)
		must(!t.call.Type.IsNarrow() || r.plan.Bits != 0 || got.roundings <= max(levels, 1), "a narrow float is rounded %d times", got.roundings)
		must(!t.tuning.Reproducible || r.plan.Bits != 0 || got.order == rankOrder, "a reproducible result is not in rank order")
	}
}
