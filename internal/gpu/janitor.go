package gpu

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// janitor frees and unmaps. That waits for every stream and holds up every launch, so it must not be
// done while one of the streams waits for a peer, who may in turn be waiting for this process's next call.
//
// A round that has nothing to free, no script to watch and no communicator to serve does not call the driver.
type janitor struct {
	quiet   sync.RWMutex // held for a chore, and shared to start a wait
	waiting atomic.Int32 // scripts and latches that may be making a stream wait
	scripts atomic.Int32 // that have not been recycled

	roundMu sync.Mutex  // held during a round
	due     atomic.Bool // a timer is set for the next

	choreMu sync.Mutex
	chores  []func()
}

const tendInterval = 100 * time.Millisecond

// later runs a chore once no stream waits for a peer.
func (d *Device) later(chore func()) {
	d.choreMu.Lock()
	d.chores = append(d.chores, chore)
	d.choreMu.Unlock()
	d.tend()
}

// tend makes sure that the janitor makes another round.
func (d *Device) tend() {
	if d.due.Load() || d.due.Swap(true) {
		return
	}
	time.AfterFunc(tendInterval, func() {
		d.roundMu.Lock()
		defer d.roundMu.Unlock()
		d.due.Store(false)
		if untilExit() > 0 || d.makeRound(keepIdle) {
			d.tend()
		}
	})
}

// makeRound frees what has been idle for that long, and reports whether another round is needed.
func (d *Device) makeRound(idle time.Duration) (more bool) {
	running := d.scripts.Load() > 0 && d.inspect() == nil
	if running {
		d.reclaim()
	}
	members := d.currentMembers()
	if len(members) > 0 || running {
		freed := d.sweepExports()
		for _, m := range members {
			m.sweep(freed)
		}
	}
	for _, p := range []*pool{&d.pinned, &d.spare} {
		stale, left := p.trim(idle)
		for _, b := range stale {
			d.later(b.free)
		}
		more = more || left
	}
	done := d.whileQuiet(d.doChores)
	return more || running || len(members) > 0 || !done
}

func (d *Device) currentMembers() []*Member {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Keys(d.members))
}

func (d *Device) doChores() {
	d.choreMu.Lock()
	chores := d.chores
	d.chores = nil
	d.choreMu.Unlock()
	for _, chore := range chores {
		chore()
	}
}

// whileQuiet does some work unless a stream may be waiting for a peer, and reports whether it did.
func (d *Device) whileQuiet(work func()) bool {
	d.quiet.Lock()
	defer d.quiet.Unlock()
	if d.waiting.Load() > 0 {
		return false
	}
	work()
	return true
}

// beginWaiting is called before a stream is made to wait for a peer.
func (d *Device) beginWaiting() {
	d.quiet.RLock()
	defer d.quiet.RUnlock()
	d.waiting.Add(1)
}

// flush returns once all that operations have finished with is free. If ctx ends first, the janitor does the rest.
func (d *Device) flush(ctx context.Context) error {
	flushed := make(chan struct{})
	go func() { // since freeing waits for the program's own kernels, however long they take
		defer close(flushed)
		for ctx.Err() == nil && !d.tryToFlush() {
			time.Sleep(time.Millisecond)
		}
	}()
	select {
	case <-flushed:
	case <-ctx.Done():
	}
	return ctx.Err()
}

func (d *Device) tryToFlush() (flushed bool) {
	d.roundMu.Lock()
	defer d.roundMu.Unlock()
	settled := d.waiting.Load() == 0 && (d.Err() != nil || !d.reclaim())
	d.makeRound(0)
	return settled && d.whileQuiet(d.doChores)
}

// Settle does at once what the janitor has left to do on each GPU that has no communicator. Nothing calls
// the driver for those afterwards, so the program may reset them or exit. It waits for their streams until ctx ends.
func Settle(ctx context.Context) {
	all := opened()
	// Pinned memory belongs to all GPUs, so a stream that waits on one could hold up the others' freeing.
	if untilExit() > 0 || slices.ContainsFunc(all, func(d *Device) bool { return d.waiting.Load() > 0 && len(d.currentMembers()) > 0 }) {
		return
	}
	for _, d := range all {
		if len(d.currentMembers()) == 0 {
			_ = d.flush(ctx) // the caller has ended its communicator either way
		}
	}
}
