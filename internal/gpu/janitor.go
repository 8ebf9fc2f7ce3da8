package gpu

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// janitor frees and unmaps. That waits for every stream and holds up every launch, so it must not be
// done while one of the streams waits for a peer, who may in turn be waiting for this process's next call.
type janitor struct {
	quiet   sync.RWMutex // held for a chore, and shared to start a wait
	waiting atomic.Int32 // scripts that may be making a stream wait

	choreMu sync.Mutex
	chores  []func()
	tending bool
	called  bool // tend has been, since the last round began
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
	d.choreMu.Lock()
	defer d.choreMu.Unlock()
	if d.called = true; !d.tending {
		d.tending = true
		time.AfterFunc(tendInterval, d.makeRound)
	}
}

func (d *Device) makeRound() {
	d.choreMu.Lock()
	d.called = false
	d.choreMu.Unlock()
	healthy := d.inspect() == nil
	more := d.reclaim() && healthy

	freed := d.sweepExports()
	d.mu.Lock()
	members := slices.Collect(maps.Keys(d.members))
	d.mu.Unlock()
	for _, m := range members {
		m.sweep(freed)
	}
	for _, p := range []*pool{&d.pinned, &d.spare} {
		stale, left := p.trim()
		for _, b := range stale {
			d.later(b.free)
		}
		more = more || left
	}
	d.doChores()

	d.choreMu.Lock()
	defer d.choreMu.Unlock()
	if d.tending = more || d.called || len(members) > 0 || len(d.chores) > 0; d.tending {
		time.AfterFunc(tendInterval, d.makeRound)
	}
}

func (d *Device) doChores() {
	d.quiet.Lock()
	defer d.quiet.Unlock()
	if d.waiting.Load() > 0 {
		return
	}
	d.choreMu.Lock()
	chores := d.chores
	d.chores = nil
	d.choreMu.Unlock()
	for _, chore := range chores {
		chore()
	}
}

// beginWaiting is called before a stream is made to wait for a peer.
func (d *Device) beginWaiting() {
	d.quiet.RLock()
	defer d.quiet.RUnlock()
	d.waiting.Add(1)
}
