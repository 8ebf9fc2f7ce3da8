package elastic

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti/internal/communicator"
	"github.com/tutti-ccl/tutti/internal/status"
)

const (
	// lateAfter is how long steps wait for a member before a warning names it, in units of the suspicion time.
	// That makes it 30 s, which lets a member save a checkpoint or evaluate a model without noise.
	lateAfter = 10
	// checksPerWarning is how often a stalled member looks for latecomers in that time. Each check asks all members.
	checksPerWarning = 4
)

// SetTimeout bounds how long steps wait for members. The default, 0, sets no limit.
//
// Once at least half of the group has waited that long for this member, it is evicted, and joins again in its next Step.
// Once this member has waited that long for the group to reach MinSize, its Step fails.
func (g *Group) SetTimeout(timeout time.Duration) {
	g.timeout.Store(int64(timeout))
	select {
	case g.timeoutChanged <- struct{}{}:
	default:
	}
}

func (g *Group) hasTimedOut(waited time.Duration) bool {
	timeout := time.Duration(g.timeout.Load())
	return timeout > 0 && waited >= timeout
}

// lateWatch looks for members whose programs hang. Such a member still sends heartbeats, so the others would wait for
// it for ever. It also still runs this watch, which sees that a majority is waiting, and takes it out of the group.
type lateWatch struct {
	group   *Group // The watch uses only its config, settings, timeout and door.
	comm    *communicator.Communicator
	members []Member
	stop    func()
	evicted atomic.Bool // the watch has closed comm
}

// watchForLateMembers begins the watch of a communicator whose ranks all have the state.
func (g *Group) watchForLateMembers() {
	g.stopWatch()
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan struct{})
	g.watch = &lateWatch{group: g, comm: (*communicator.Communicator)(g.comm), members: g.members}
	g.watch.stop = func() {
		cancel()
		<-ended
	}
	go func(w *lateWatch) {
		defer close(ended)
		w.run(ctx)
	}(g.watch)
}

func (g *Group) stopWatch() {
	if g.watch != nil {
		g.watch.stop()
	}
}

// wasLate reports whether this member has been evicted from its present communicator for being late.
func (g *Group) wasLate() bool { return g.watch != nil && g.watch.evicted.Load() }

// run counts its checks in place of time, which a pause of the whole job would add to.
func (w *lateWatch) run(ctx context.Context) {
	var stalled time.Duration // since this member's last collective
	var waited time.Duration  // how long this member has waited for others, or they for it
	var wasLate bool          // which of the two that is
	for progress := w.comm.Progress(); ; {
		interval, warnAfter := w.periods()
		select {
		case <-ctx.Done():
			return
		case <-w.group.timeoutChanged:
			continue
		case <-time.After(interval):
		}
		if latest := w.comm.Progress(); latest != progress {
			progress, waited, stalled = latest, 0, 0
			continue
		}
		late := w.comm.Latecomers()
		isLate := slices.Contains(late, w.comm.Rank())
		if isLate != wasLate {
			wasLate, waited = isLate, 0
		}
		stalled += interval
		waited += interval
		switch {
		case len(late) == 0:
			waited = 0
			if isDue(stalled, interval, warnAfter) {
				w.warnOfOtherCommunicators(warnAfter / 2)
			}
		case !isLate:
			if isDue(waited, interval, warnAfter) {
				w.group.settings.Log.Warn("tutti: the group is waiting for members that are alive but late", "late", w.names(late), "waited", waited)
			}
		case w.group.hasTimedOut(waited) && 2*len(late) <= w.comm.Remaining():
			w.evict(waited)
			return
		}
	}
}

// periods returns the time between two checks, and between two warnings. A warning comes before any eviction.
func (w *lateWatch) periods() (check, warning time.Duration) {
	warning = lateAfter * w.group.settings.Suspicion()
	if timeout := time.Duration(w.group.timeout.Load()); timeout > 0 {
		warning = min(warning, max(timeout/2, checksPerWarning*time.Millisecond))
	}
	return warning / checksPerWarning, warning
}

func (w *lateWatch) evict(waited time.Duration) {
	w.group.settings.Log.Warn("tutti: the group has evicted this member for being late; it joins again if its program goes on",
		"member", w.group.config.Name, "waited", waited)
	w.evicted.Store(true)
	w.group.door.shut(false)
	w.comm.Abort()
}

// isDue reports whether the last interval of a wait has taken it past a multiple of period.
func isDue(waited, interval, period time.Duration) bool {
	return waited/period > (waited-interval)/period
}

// warnOfOtherCommunicators names the ranks that hold up a step which communicates outside the group's communicator.
func (w *lateWatch) warnOfOtherCommunicators(waited time.Duration) {
	for name, late := range status.Latecomers(waited) {
		w.group.settings.Log.Warn("tutti: a collective is waiting for ranks that are alive but late", "late", late, "communicator", name)
	}
}

func (w *lateWatch) names(ranks []int) (names []string) {
	for _, rank := range ranks {
		names = append(names, w.members[rank].Name)
	}
	return names
}
