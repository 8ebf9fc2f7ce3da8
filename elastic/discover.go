package elastic

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/directory"
)

const (
	// scanInterval is the pause between a newcomer's scans of the directory.
	scanInterval = 100 * time.Millisecond
	// vacancyWait is how long a directory must show no member before a process founds a group there. An emptied
	// directory looks like an unused one until the members have put their records back, for which this allows five tries.
	vacancyWait = 5 * refreshInterval
)

// directoryView is what a newcomer has found in the directory.
type directoryView struct {
	running      []directory.Record // of members that are not known to be gone
	founders     []directory.Record // of the candidates for founder
	hasDeadGroup bool               // all members of some group have failed
	over         error              // wraps ErrJobOver, if the job is
}

func (view directoryView) doors() (doors []string) {
	for _, r := range view.running {
		doors = append(doors, r.Doors...)
	}
	return doors
}

// scan reads the directory for a process that is no member.
func (reg *registration) scan(ctx context.Context) (view directoryView, err error) {
	if reg.localSecret { // the members may have put their secret back since the last scan
		key, err := directory.SecretIn(reg.values.Directory.Path)
		if err != nil {
			return view, err
		}
		reg.values.Secret = key
		reg.records.UseSecret(key, true)
	}
	records, err := reg.others(ctx, func(directory.Record) bool { return true })
	if err != nil {
		return view, err
	}
	hasLiveGroup := false
	for _, group := range summarizeGroups(records) {
		view.running = append(view.running, group.running...)
		switch {
		case group.isOver():
			view.over = fmt.Errorf("%w: it ended after %d steps; for a new run in the same place, set TUTTI_JOB to a new name",
				ErrJobOver, group.steps)
		case group.isDead():
			view.hasDeadGroup = true
		default:
			hasLiveGroup = true
		}
	}
	if hasLiveGroup {
		view.over = nil
	}
	view.founders = slices.DeleteFunc(records, func(r directory.Record) bool { return r.Phase != directory.Founding })
	return view, nil
}

// electFounder tries to make this process the founder, and returns nil if it is.
//
// A process founds the group only if, after writing its record, it finds no other candidate or member. Of two that
// write, the later sees the earlier, so at most one wins. Of those that see each other, all but the one with the
// lowest token withdraw, so one does win.
func (reg *registration) electFounder(ctx context.Context, view directoryView) error {
	if slices.ContainsFunc(view.founders, func(r directory.Record) bool { return r.Token < reg.token }) {
		reg.deregister()
		return unanswered(view.founders)
	}
	if err := reg.write(ctx, directory.Founding); err != nil {
		return err
	}
	view, err := reg.scan(ctx)
	if err != nil {
		return err
	}
	if others := slices.Concat(view.founders, view.running); len(others) > 0 {
		return unanswered(others)
	}
	own, err := reg.records.Get(ctx, reg.written.Name)
	if err == nil && own.Name == "" {
		err = errors.New("this process's record was removed")
	}
	return errors.Join(err, view.over)
}

// unanswered explains a wait for processes that can be neither reached nor proved dead.
func unanswered(records []directory.Record) error {
	p := records[0].Process
	return fmt.Errorf("no member answers, but process %d on %s and %d more may only be paused or cut off; "+
		"if all of them are dead, set TUTTI_JOB to a new name to start again", p.PID, p.Host, len(records)-1)
}
