package elastic

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/directory"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

const (
	// checkInterval is how soon a member puts back a record that was lost. It is well within vacancyWait.
	checkInterval = 400 * time.Millisecond
	// complaintInterval keeps a lasting trouble from filling the log.
	complaintInterval = time.Minute
)

// listing is a process's part in the directory through which identical processes find each other.
//
// While the process is a member, a goroutine called the keeper maintains its record and looks out for rival groups.
// Otherwise the record is the caller's, who uses it to found a group.
type listing struct {
	records     *directory.Records
	values      *settings.Values
	localSecret bool // it is kept in the directory
	token       uint64
	process     directory.Process
	doors       []string
	beacon      *socket.Port
	written     directory.Record // the last that was tried; it has no name if there is none

	stopKeeper func() // nil unless it runs
	changed    chan struct{}
	rivalry    rivalry

	mu       sync.Mutex
	standing standing // written by the caller
}

// standing is a member's place in its group.
type standing struct {
	group, generation uint64
	members           map[uint64]bool // their tokens on rank 0, which removes the records of those that have left; nil elsewhere
}

func newListing(values *settings.Values, localSecret bool, doors []string) (*listing, error) {
	l := &listing{
		values: values, localSecret: localSecret, token: wire.Random(), process: thisProcess(), doors: doors,
		changed: make(chan struct{}, 1),
	}
	var err error
	if l.records, err = directory.OpenRecords(values.Directory, values.Job, values.TLS); err != nil {
		return nil, err
	}
	l.records.UseSecret(values.Secret, localSecret)
	if l.beacon, err = openBeacon(l.token); err != nil {
		l.records.Close()
		return nil, err
	}
	return l, nil
}

func (l *listing) currentStanding() standing {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.standing
}

// write gives this process's record a phase, and its present standing.
func (l *listing) write(ctx context.Context, phase directory.Phase) error {
	if l.written.Name == "" {
		l.written.Name = l.records.NameFor(l.token)
	}
	s := l.currentStanding()
	l.written = directory.Record{
		Name: l.written.Name, Token: l.token, Phase: phase, Process: l.process, Doors: l.doors,
		Group: s.group, Generation: s.generation, Steps: l.rivalry.ownSteps.Load(),
	}
	return l.records.Put(ctx, l.written)
}

// update has the keeper publish a new standing.
func (l *listing) update(s standing) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.standing = s
	select {
	case l.changed <- struct{}{}:
	default:
	}
}

// enrol records this process as a member, before it gets the state, and starts the keeper.
// The whole group may be waiting, so a directory that is slow or full is left to the keeper.
func (l *listing) enrol(ctx context.Context, s standing) {
	l.rivalry = rivalry{} // it may have been another group's member
	l.update(s)
	ctx, cancel := context.WithTimeout(ctx, checkInterval)
	defer cancel()
	_ = l.write(ctx, directory.Running)

	life, end := context.WithCancel(context.Background())
	var keeper sync.WaitGroup
	keeper.Go(func() { l.keep(life) })
	l.stopKeeper = func() {
		end()
		keeper.Wait()
		l.stopKeeper = nil
	}
}

func (l *listing) keep(ctx context.Context) {
	var complained time.Time
	for {
		isNews := false
		select {
		case <-l.changed:
			isNews = true
		case <-time.After(checkInterval):
		case <-ctx.Done():
			return
		}
		err := l.check(ctx, isNews)
		if err != nil && ctx.Err() == nil && time.Since(complained) > complaintInterval {
			complained = time.Now()
			l.values.Log.Warn("tutti: cannot keep this member's record or the secret at the rendezvous, so newcomers may not find the group",
				"rendezvous", l.values.Rendezvous, "error", err)
		}
	}
}

// check puts back what was lost or is out of date.
func (l *listing) check(ctx context.Context, isNews bool) error {
	s := l.currentStanding()
	stored, unreadable := l.records.Get(ctx, l.written.Name)
	isLost := unreadable != nil || stored.Phase != directory.Running
	surveys := l.rivalry.wantsSurvey(isLost, isNews, s.members != nil)
	var err error
	if isLost || stored.Generation != s.generation || surveys && stored.Steps != l.rivalry.ownSteps.Load() {
		err = l.write(ctx, directory.Running)
	}
	if surveys {
		err = cmp.Or(err, l.survey(ctx, s))
	}
	if l.localSecret && l.rivalry.verdict() == carryOn { // of two groups, the one that stays has the say
		err = cmp.Or(err, directory.RestoreSecret(l.values.Directory.Path, l.values.Secret))
	}
	return err
}

// others returns the other processes' records. It notes the deaths that it can prove, for hosts that cannot.
func (l *listing) others(ctx context.Context, isOfInterest func(directory.Record) bool) ([]directory.Record, error) {
	all, err := l.records.All(ctx)
	if err != nil {
		return nil, err
	}
	for i, r := range all {
		if !mayLive(r) || r.Token == l.token || !isOfInterest(r) || !isProvedDead(r, l.process) {
			continue
		}
		if all[i], err = l.records.Get(ctx, r.Name); err != nil { // it may have closed since it was read
			return nil, err
		}
		if mayLive(all[i]) {
			all[i].Phase = directory.Failed
			_ = l.records.Put(ctx, all[i]) // or the next to look does
		}
	}
	return slices.DeleteFunc(all, func(r directory.Record) bool { return r.Name == "" || r.Token == l.token }), nil
}

func mayLive(r directory.Record) bool {
	return r.Phase == directory.Founding || r.Phase == directory.Running
}

// withdraw removes this process's record, if it has one.
func (l *listing) withdraw() {
	if l.stopKeeper != nil {
		l.stopKeeper()
	}
	if l.written.Name == "" {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), checkInterval)
	defer cancel()
	if l.records.Remove(ctx, l.written.Name) == nil {
		l.written = directory.Record{}
	}
}

// close leaves a member's last record, which tells later newcomers whether the job is over.
func (l *listing) close(last directory.Phase) {
	defer l.beacon.Close()
	defer l.records.Close()
	if l.stopKeeper == nil {
		l.withdraw()
		return
	}
	l.stopKeeper()
	err := l.write(context.Background(), last)
	if err != nil {
		l.values.Log.Warn("tutti: cannot record at the rendezvous that this member has left, so a newcomer may not learn that the job is over",
			"rendezvous", l.values.Rendezvous, "error", err)
	}
}
