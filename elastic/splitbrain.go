package elastic

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti/internal/directory"
)

// A job has a split brain if it has two groups. A newcomer can found a second group only if the directory was emptied
// while every member was paused or cut off from it. Once the two groups see each other's records, the one with fewer
// committed steps stops.
//
// A record never overstates its group's steps, and a group that stops commits no more. So at most one stops.
// Both pause while they see the other's steps change, so the records catch up, and one does stop.

const (
	// fullScanInterval is how often rank 0 reads all records.
	fullScanInterval = 2 * time.Second
	// pauseTime gives the other group the time for two full scans.
	pauseTime = 2*fullScanInterval + time.Second
)

// action is what a member has its group do before the next step.
type action int

const (
	proceed    action = iota
	pauseSteps        // until both groups' records are up to date
	stopGroup         // with ErrSuperseded, since the other group is ahead
)

// splitBrain is what a member knows of other groups of its job.
type splitBrain struct {
	ownSteps atomic.Uint64 // written by the Group's goroutine

	// Only the refresher uses these.
	scanned time.Time // the time of the last full scan
	scanDue bool

	mu          sync.Mutex // guards the rest, which the refresher writes
	other       otherGroup // the one with the most steps, or the zero value if there is none
	pausedUntil time.Time
}

// otherGroup is what the records show of another group.
type otherGroup struct {
	steps    uint64
	winsTies bool // it stays if both have the same steps
	exists   bool
}

func (b *splitBrain) action() action {
	b.mu.Lock()
	defer b.mu.Unlock()
	own := b.ownSteps.Load()
	switch {
	case !b.other.exists:
		return proceed
	case b.other.steps > own || b.other.steps == own && b.other.winsTies:
		return stopGroup
	case time.Now().Before(b.pausedUntil):
		return pauseSteps
	}
	return proceed
}

// observe takes in the leading other group that a full scan has found, and reports whether there was none before.
func (b *splitBrain) observe(leader otherGroup, isRunning bool) (isNew bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if isRunning && leader != b.other {
		b.pausedUntil = time.Now().Add(pauseTime)
	}
	isNew = leader.exists && !b.other.exists
	b.other = leader
	b.scanned = time.Now()
	b.scanDue = false
	return isNew
}

// wantsFullScan reports whether to read all records now. As a rule only rank 0 does, since the cost would otherwise
// be the square of the group's size.
func (b *splitBrain) wantsFullScan(lostRecord, changed, isRankZero bool) bool {
	b.scanDue = b.scanDue || lostRecord || isRankZero && changed
	return b.scanDue || b.action() != proceed || isRankZero && time.Since(b.scanned) > fullScanInterval
}

// findOtherGroups makes a full scan. On rank 0, it also removes the records that are obsolete.
func (reg *registration) findOtherGroups(ctx context.Context, own membership) error {
	records, err := reg.others(ctx, func(r directory.Record) bool { return r.Group != own.group })
	if err != nil {
		return err
	}
	var leader otherGroup
	var leaderRuns bool
	var obsolete []directory.Record
	for group, summary := range summarizeGroups(records) {
		switch {
		case group == own.group:
			obsolete = append(obsolete, formerMembers(summary, own)...)
			continue
		case summary.isDead():
			obsolete = append(obsolete, summary.records...)
			continue
		case summary.isOver() && summary.steps < reg.splitBrain.ownSteps.Load():
			obsolete = append(obsolete, summary.records...)
		}
		if !leader.exists || summary.steps > leader.steps {
			leader = otherGroup{steps: summary.steps, winsTies: summary.isOver() || group > own.group, exists: true}
			leaderRuns = !summary.isOver()
		}
	}
	if reg.splitBrain.observe(leader, leaderRuns) {
		reg.values.Log.Warn("tutti: the job has a second group, since its records at the rendezvous were lost; "+
			"the one with fewer steps stops",
			"rendezvous", reg.values.Rendezvous, "steps", reg.splitBrain.ownSteps.Load(), "other_steps", leader.steps)
	}
	if own.members == nil {
		return nil
	}
	for _, r := range records {
		if r.Phase == directory.Founding { // it would find this group in any case
			obsolete = append(obsolete, r)
		}
	}
	return reg.remove(ctx, obsolete)
}

// formerMembers returns the records that those who have left this group have left behind.
func formerMembers(summary groupSummary, own membership) []directory.Record {
	return slices.DeleteFunc(summary.records, func(r directory.Record) bool {
		return r.Generation >= own.generation || own.members[r.Token]
	})
}

// remove deletes records from the oldest generation to the latest, so that what is left never looks like a job that
// is over when it is not.
func (reg *registration) remove(ctx context.Context, records []directory.Record) error {
	slices.SortFunc(records, func(a, b directory.Record) int { return cmp.Compare(a.Generation, b.Generation) })
	for _, r := range records {
		if err := reg.records.Remove(ctx, r.Name); err != nil {
			return err
		}
	}
	return nil
}
