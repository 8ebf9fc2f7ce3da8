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
	lookInterval = 100 * time.Millisecond
	// vacancyWait is how long a directory must show no member before a process founds a group there. An emptied
	// directory looks like an unused one until the members have put their records back, for which this allows five tries.
	vacancyWait = 5 * checkInterval
)

// sighting is what a newcomer has found in the directory.
type sighting struct {
	running      []directory.Record // of members that are not known to be gone
	founders     []directory.Record
	hasDeadGroup bool
	over         error // wraps ErrJobOver, if the job is
}

func (s sighting) doors() (doors []string) {
	for _, r := range s.running {
		doors = append(doors, r.Doors...)
	}
	return doors
}

// look reads the directory for a process that is no member.
func (l *listing) look(ctx context.Context) (s sighting, err error) {
	if l.localSecret { // the members may have put theirs back since
		key, err := directory.SecretIn(l.values.Directory.Path)
		if err != nil {
			return s, err
		}
		l.values.Secret = key
		l.records.UseSecret(key, true)
	}
	records, err := l.others(ctx, func(directory.Record) bool { return true })
	if err != nil {
		return s, err
	}
	goesOn := false
	for _, c := range censusByGroup(records) {
		s.running = append(s.running, c.running...)
		switch {
		case c.isOver():
			s.over = fmt.Errorf("%w: it ended after %d steps; for a new run in the same place, set TUTTI_JOB to a new name", ErrJobOver, c.steps)
		case c.isDead():
			s.hasDeadGroup = true
		default:
			goesOn = true
		}
	}
	if goesOn {
		s.over = nil
	}
	s.founders = slices.DeleteFunc(records, func(r directory.Record) bool { return r.Phase != directory.Founding })
	return s, nil
}

// stand tries to make this process the founder, and returns nil if it is.
//
// A process founds the group only if, after writing its record, it finds no other founder or member. Of two that
// write, the later sees the earlier, so at most one does. Of those that see each other, all but the lowest withdraw, so one does.
func (l *listing) stand(ctx context.Context, s sighting) error {
	if slices.ContainsFunc(s.founders, func(r directory.Record) bool { return r.Token < l.token }) {
		l.withdraw()
		return unanswered(s.founders)
	}
	if err := l.write(ctx, directory.Founding); err != nil {
		return err
	}
	s, err := l.look(ctx)
	if err != nil {
		return err
	}
	if rivals := slices.Concat(s.founders, s.running); len(rivals) > 0 {
		return unanswered(rivals)
	}
	own, err := l.records.Get(ctx, l.written.Name)
	if err == nil && own.Name == "" {
		err = errors.New("this process's record was removed")
	}
	return errors.Join(err, s.over)
}

// unanswered explains a wait for processes that can be neither reached nor proved dead.
func unanswered(records []directory.Record) error {
	p := records[0].Process
	return fmt.Errorf("no member answers, but process %d on %s and %d more may only be paused or cut off; "+
		"if all of them are dead, set TUTTI_JOB to a new name to start again", p.PID, p.Host, len(records)-1)
}
