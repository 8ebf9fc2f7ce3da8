package elastic

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/directory"
)

// census is what the records of one group add up to.
type census struct {
	records    []directory.Record
	running    []directory.Record // of members that are not known to be gone
	generation uint64             // the latest
	steps      uint64             // the most
}

// censusByGroup leaves out the processes that only wish to found a group.
func censusByGroup(records []directory.Record) map[uint64]census {
	groups := make(map[uint64]census)
	for _, r := range records {
		if r.Phase == directory.Founding {
			continue
		}
		c := groups[r.Group]
		c.records = append(c.records, r)
		if r.Phase == directory.Running {
			c.running = append(c.running, r)
		}
		c.generation, c.steps = max(c.generation, r.Generation), max(c.steps, r.Steps)
		groups[r.Group] = c
	}
	return groups
}

// isOver reports whether a member closed, and no other went on or may yet. Going on begins a new generation.
func (c census) isOver() bool {
	has := func(phase directory.Phase) bool {
		return slices.ContainsFunc(c.records, func(r directory.Record) bool { return r.Generation == c.generation && r.Phase == phase })
	}
	return has(directory.Closed) && !has(directory.Running)
}

// isDead reports whether all members have failed, which leaves the job to be started again.
func (c census) isDead() bool { return len(c.running) == 0 && !c.isOver() }
