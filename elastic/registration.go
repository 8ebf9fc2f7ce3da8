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
	// refreshInterval is how soon a member puts back a record that was lost. It is well within vacancyWait.
	refreshInterval = 400 * time.Millisecond
	// warningInterval keeps a lasting problem from filling the log.
	warningInterval = time.Minute
)

// registration is a process's record in the directory through which identical processes find each other.
//
// While the process is a member, a goroutine called the refresher maintains the record, and watches for
// other groups of the same job. At other times the Group's goroutine owns the record, and uses it to elect a founder.
type registration struct {
	records        *directory.Records
	values         *settings.Values
	localSecret    bool   // the job's secret is kept in the directory
	token          uint64 // a random number that names the record
	process        directory.Process
	doors          []string
	livenessSocket *socket.Port
	splitBrain     splitBrain

	written       directory.Record // the last that the record's owner tried to write; it has no name if there is none
	stopRefresher func()           // nil unless the refresher runs; only the Group's goroutine uses it
	changed       chan struct{}    // tells the refresher of a new membership

	mu         sync.Mutex
	membership membership // written by the Group's goroutine, under mu
}

// membership is a member's place in its group.
type membership struct {
	group, generation uint64
	// members has the tokens of all members. It is set only on rank 0, which removes the records of those that have left.
	members map[uint64]bool
}

func newRegistration(values *settings.Values, localSecret bool, doors []string) (*registration, error) {
	reg := &registration{
		values: values, localSecret: localSecret, token: wire.Random(), process: thisProcess(), doors: doors,
		changed: make(chan struct{}, 1),
	}
	var err error
	if reg.records, err = directory.OpenRecords(values.Directory, values.Job, values.TLS); err != nil {
		return nil, err
	}
	reg.records.UseSecret(values.Secret, localSecret)
	if reg.livenessSocket, err = openLivenessSocket(reg.token); err != nil {
		reg.records.Close()
		return nil, err
	}
	return reg, nil
}

func (reg *registration) currentMembership() membership {
	reg.mu.Lock()
	defer reg.mu.Unlock()
	return reg.membership
}

// write stores this process's record, with a phase and its present membership.
func (reg *registration) write(ctx context.Context, phase directory.Phase) error {
	if reg.written.Name == "" {
		reg.written.Name = reg.records.NameFor(reg.token)
	}
	m := reg.currentMembership()
	reg.written = directory.Record{
		Name: reg.written.Name, Token: reg.token, Phase: phase, Process: reg.process, Doors: reg.doors,
		Group: m.group, Generation: m.generation, Steps: reg.splitBrain.ownSteps.Load(),
	}
	return reg.records.Put(ctx, reg.written)
}

// update has the refresher publish a new membership.
func (reg *registration) update(m membership) {
	reg.mu.Lock()
	defer reg.mu.Unlock()
	reg.membership = m
	select {
	case reg.changed <- struct{}{}:
	default:
	}
}

// register records this process as a member, before it gets the state, and starts the refresher. The whole group may
// be waiting, so a write that is slow or fails is left to the refresher.
func (reg *registration) register(ctx context.Context, m membership) {
	reg.splitBrain = splitBrain{} // it may have been another group's member
	reg.update(m)
	ctx, cancel := context.WithTimeout(ctx, refreshInterval)
	defer cancel()
	_ = reg.write(ctx, directory.Running)

	life, end := context.WithCancel(context.Background())
	var refresher sync.WaitGroup
	refresher.Go(func() { reg.refreshLoop(life) })
	reg.stopRefresher = func() {
		end()
		refresher.Wait()
		reg.stopRefresher = nil
	}
}

// refreshLoop is the refresher. It runs until ctx ends.
func (reg *registration) refreshLoop(ctx context.Context) {
	var warned time.Time
	for {
		changed := false
		select {
		case <-reg.changed:
			changed = true
		case <-time.After(refreshInterval):
		case <-ctx.Done():
			return
		}
		err := reg.refresh(ctx, changed)
		if err != nil && ctx.Err() == nil && time.Since(warned) > warningInterval {
			warned = time.Now()
			reg.values.Log.Warn("tutti: cannot keep this member's record or the secret at the rendezvous, "+
				"so newcomers may not find the group",
				"rendezvous", reg.values.Rendezvous, "error", err)
		}
	}
}

// refresh rewrites the record and the secret if they were lost or are out of date, and looks for other groups when
// that is due.
func (reg *registration) refresh(ctx context.Context, changed bool) error {
	m := reg.currentMembership()
	stored, unreadable := reg.records.Get(ctx, reg.written.Name)
	isLost := unreadable != nil || stored.Phase != directory.Running
	scans := reg.splitBrain.wantsFullScan(isLost, changed, m.members != nil)
	var err error
	if isLost || stored.Generation != m.generation || scans && stored.Steps != reg.splitBrain.ownSteps.Load() {
		err = reg.write(ctx, directory.Running)
	}
	if scans {
		err = cmp.Or(err, reg.findOtherGroups(ctx, m))
	}
	if reg.localSecret && reg.splitBrain.action() == proceed { // of two groups, the one that stays restores its secret
		err = cmp.Or(err, directory.RestoreSecret(reg.values.Directory.Path, reg.values.Secret))
	}
	return err
}

// others returns the other processes' records. Among those of interest, it marks as failed the ones whose death it
// can prove, for the sake of hosts that cannot.
func (reg *registration) others(ctx context.Context, isOfInterest func(directory.Record) bool) ([]directory.Record, error) {
	all, err := reg.records.All(ctx)
	if err != nil {
		return nil, err
	}
	for i, r := range all {
		if !mayLive(r) || r.Token == reg.token || !isOfInterest(r) || !isProvedDead(r, reg.process) {
			continue
		}
		if all[i], err = reg.records.Get(ctx, r.Name); err != nil { // it may have closed since it was read
			return nil, err
		}
		if mayLive(all[i]) {
			all[i].Phase = directory.Failed
			_ = reg.records.Put(ctx, all[i]) // if this fails, the next process to scan does it
		}
	}
	return slices.DeleteFunc(all, func(r directory.Record) bool { return r.Name == "" || r.Token == reg.token }), nil
}

func mayLive(r directory.Record) bool {
	return r.Phase == directory.Founding || r.Phase == directory.Running
}

// deregister removes this process's record, if it has one.
func (reg *registration) deregister() {
	if reg.stopRefresher != nil {
		reg.stopRefresher()
	}
	if reg.written.Name == "" {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), refreshInterval)
	defer cancel()
	if reg.records.Remove(ctx, reg.written.Name) == nil {
		reg.written = directory.Record{}
	}
}

// close leaves a member's last record, which tells later newcomers whether the job is over.
func (reg *registration) close(last directory.Phase) {
	defer reg.livenessSocket.Close()
	defer reg.records.Close()
	if reg.stopRefresher == nil {
		reg.deregister()
		return
	}
	reg.stopRefresher()
	err := reg.write(context.Background(), last)
	if err != nil {
		reg.values.Log.Warn("tutti: cannot record at the rendezvous that this member has left, "+
			"so a newcomer may not learn that the job is over",
			"rendezvous", reg.values.Rendezvous, "error", err)
	}
}
