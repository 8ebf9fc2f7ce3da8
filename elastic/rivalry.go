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

// A newcomer can found a second group only if the directory was emptied while every member was paused or cut off
// from it. Once the two groups see each other's records, the one with fewer committed steps stops.
//
// A record never overstates its group's steps, and a group that stops commits no more. So at most one stops.
// Both stand still while they see the other's steps change, so the records catch up, and one does stop.

const (
	// surveyInterval is how often one member of a group reads all records.
	surveyInterval = 2 * time.Second
	// standstill gives a rival the time for two surveys.
	standstill = 2*surveyInterval + time.Second
)

// verdict is what a member has its group do before the next step.
type verdict int

const (
	carryOn verdict = iota
	standStill
	giveWay
)

// rivalry is what a member knows of other groups of its job.
type rivalry struct {
	ownSteps atomic.Uint64 // written by the group's caller

	// These belong to the keeper.
	surveyed   time.Time
	owesSurvey bool

	mu         sync.Mutex // the keeper writes the rest
	rival      rival      // the zero value if there is none
	stillUntil time.Time
}

type rival struct {
	steps    uint64
	winsTies bool
	exists   bool
}

func (r *rivalry) verdict() verdict {
	r.mu.Lock()
	defer r.mu.Unlock()
	own := r.ownSteps.Load()
	switch {
	case !r.rival.exists:
		return carryOn
	case r.rival.steps > own || r.rival.steps == own && r.rival.winsTies:
		return giveWay
	case time.Now().Before(r.stillUntil):
		return standStill
	}
	return carryOn
}

// note takes in the leading rival that a survey found, and reports whether there was none before.
func (r *rivalry) note(leader rival, isRunning bool) (isNew bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if isRunning && leader != r.rival {
		r.stillUntil = time.Now().Add(standstill)
	}
	isNew = leader.exists && !r.rival.exists
	r.rival = leader
	r.surveyed, r.owesSurvey = time.Now(), false
	return isNew
}

// wantsSurvey reports whether to read all records now. If every member always did, the cost would be the square of their number.
func (r *rivalry) wantsSurvey(lostRecord, isNews, isRankZero bool) bool {
	r.owesSurvey = r.owesSurvey || lostRecord || isRankZero && isNews
	return r.owesSurvey || r.verdict() != carryOn || isRankZero && time.Since(r.surveyed) > surveyInterval
}

// survey looks for rival groups. On rank 0, it also removes those that are of no more use.
func (l *listing) survey(ctx context.Context, own standing) error {
	records, err := l.others(ctx, func(r directory.Record) bool { return r.Group != own.group })
	if err != nil {
		return err
	}
	var leader rival
	var leaderRuns bool
	var useless []directory.Record
	for group, c := range censusByGroup(records) {
		switch {
		case group == own.group:
			useless = append(useless, formerMembers(c, own)...)
			continue
		case c.isDead():
			useless = append(useless, c.records...)
			continue
		case c.isOver() && c.steps < l.rivalry.ownSteps.Load():
			useless = append(useless, c.records...)
		}
		if !leader.exists || c.steps > leader.steps {
			leader, leaderRuns = rival{steps: c.steps, winsTies: c.isOver() || group > own.group, exists: true}, !c.isOver()
		}
	}
	if l.rivalry.note(leader, leaderRuns) {
		l.values.Log.Warn("tutti: the job has a second group, since its records at the rendezvous were lost; the one with fewer steps stops",
			"rendezvous", l.values.Rendezvous, "steps", l.rivalry.ownSteps.Load(), "other_steps", leader.steps)
	}
	if own.members == nil {
		return nil
	}
	for _, r := range records {
		if r.Phase == directory.Founding { // it would find this group in any case
			useless = append(useless, r)
		}
	}
	return l.remove(ctx, useless)
}

func formerMembers(c census, own standing) []directory.Record {
	return slices.DeleteFunc(c.records, func(r directory.Record) bool { return r.Generation >= own.generation || own.members[r.Token] })
}

// remove goes from the oldest generation to the latest, so that what is left never looks like a job that is over when it is not.
func (l *listing) remove(ctx context.Context, records []directory.Record) error {
	slices.SortFunc(records, func(a, b directory.Record) int { return cmp.Compare(a.Generation, b.Generation) })
	for _, r := range records {
		if err := l.records.Remove(ctx, r.Name); err != nil {
			return err
		}
	}
	return nil
}
