package elastic

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/directory"
)

// groupSummary is what the records of one group add up to.
type groupSummary struct {
	records    []directory.Record
	running    []directory.Record // of members that are not known to be gone
	generation uint64             // the latest
	steps      uint64             // the most
}

// summarizeGroups sums up the records of each group, by its number. It leaves out the candidates for founder.
func summarizeGroups(records []directory.Record) map[uint64]groupSummary {
	groups := make(map[uint64]groupSummary)
	for _, r := range records {
		if r.Phase == directory.Founding {
			continue
		}
		g := groups[r.Group]
		g.records = append(g.records, r)
		if r.Phase == directory.Running {
			g.running = append(g.running, r)
		}
		g.generation = max(g.generation, r.Generation)
		g.steps = max(g.steps, r.Steps)
		groups[r.Group] = g
	}
	return groups
}

// isOver reports whether the job has ended: in the latest generation a member has closed, and none is running.
// Members that go on after another has closed begin a new generation.
func (g groupSummary) isOver() bool {
	has := func(phase directory.Phase) bool {
		return slices.ContainsFunc(g.records, func(r directory.Record) bool {
			return r.Generation == g.generation && r.Phase == phase
		})
	}
	return has(directory.Closed) && !has(directory.Running)
}

// isDead reports whether all members have failed, which leaves the job to be started again.
func (g groupSummary) isDead() bool { return len(g.running) == 0 && !g.isOver() }
