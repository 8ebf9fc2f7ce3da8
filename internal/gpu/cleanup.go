package gpu

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// cleanupState schedules a device's cleanup passes. A pass recycles command lists, notices a broken GPU, finds the
// exported allocations that have been freed, trims the pools, and runs the deferred frees.
//
// A free or an unmap waits for every stream and blocks every launch meanwhile. It must therefore not start while a
// stream waits for a peer, who may in turn be waiting for this process's next launch.
//
// A pass does not call the driver if the device has no client, no command list and nothing to free.
//
// Passes go on while a command list is live, a stream may be waiting,
// a free is pending or a pooled block has yet to expire. They also go on while
// a client shares memory through CUDA IPC, even if it is idle: neither the application's frees nor a peer's can be
// learnt of except by polling, and a mapping keeps freed memory in use. Any other idle client costs no timer.
type cleanupState struct {
	// freeMu is held exclusively during a free, and shared while peerWaits is incremented. So no wait begins during a free.
	freeMu    sync.RWMutex
	peerWaits atomic.Int32 // the command lists and latches that may be making a stream wait for a peer
	liveLists atomic.Int32 // the command lists that have not been recycled

	passMu    sync.Mutex  // held during a pass
	scheduled atomic.Bool // the timer is set for another pass

	deferredMu sync.Mutex
	deferred   []func() // guarded by deferredMu
}

// cleanupInterval is the time between passes. A freed allocation takes one pass in its owner and one
// in a peer to be unmapped, so its memory comes back within about twice this time.
const cleanupInterval = 100 * time.Millisecond

// Client is a communicator's rank, as its device sees it. Any goroutine may call its methods.
type Client interface {
	// SweepMappings is called in each cleanup pass, with the IDs of this process's exported allocations that have been
	// freed. The client announces those to its peers, and releases its mappings of the ones that peers have announced.
	// It reports whether it still has mappings. A client that makes a new one must call ScheduleCleanup.
	SweepMappings(freed []uint64) (more bool)
	// MayBeReplaying reports whether a graph may be making a stream wait for a peer, although no peer wait has been noted.
	// It may block in the driver.
	MayBeReplaying() bool
	// ReleaseMappings releases all of the client's mappings of its peers' memory.
	ReleaseMappings()
	// ReleaseStreams releases the streams that the client's failure holds, and reports whether there were any.
	ReleaseStreams() (held bool)
}

// Attach adds a client to the device.
func (d *Device) Attach(c Client) {
	d.mu.Lock()
	d.clients[c] = true
	d.mu.Unlock()
	d.ScheduleCleanup()
}

// Detach removes a client. A cleanup pass that has begun may still call it.
func (d *Device) Detach(c Client) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.clients, c)
}

func (d *Device) currentClients() []Client {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Keys(d.clients))
}

// BeginPeerWait must be called before a stream is made to wait for a peer. It waits for a deferred free that is
// running, and no other starts until EndPeerWait.
func (d *Device) BeginPeerWait() {
	d.cleanup.freeMu.RLock()
	defer d.cleanup.freeMu.RUnlock()
	d.cleanup.peerWaits.Add(1)
}

// NotePeerWait is BeginPeerWait for a wait that the program has begun by launching a graph. It never blocks.
func (d *Device) NotePeerWait() { d.cleanup.peerWaits.Add(1) }

// EndPeerWait says that a wait which BeginPeerWait announced has been released. It never blocks.
func (d *Device) EndPeerWait() { d.cleanup.peerWaits.Add(-1) }

func (d *Device) hasPeerWait() bool { return d.cleanup.peerWaits.Load() > 0 }

// ifNoPeerWait does some work unless a stream may be waiting for a peer, and reports whether it did.
func (d *Device) ifNoPeerWait(work func()) bool {
	d.cleanup.freeMu.Lock()
	defer d.cleanup.freeMu.Unlock()
	if d.hasPeerWait() {
		return false
	}
	work()
	return true
}

// Defer has a cleanup pass call free, at a time when no stream waits for a peer.
func (d *Device) Defer(free func()) {
	c := &d.cleanup
	c.deferredMu.Lock()
	c.deferred = append(c.deferred, free)
	c.deferredMu.Unlock()
	d.ScheduleCleanup()
}

func (d *Device) hasDeferred() bool {
	d.cleanup.deferredMu.Lock()
	defer d.cleanup.deferredMu.Unlock()
	return len(d.cleanup.deferred) > 0
}

func (d *Device) runDeferred() {
	c := &d.cleanup
	for { // one free may defer another
		c.deferredMu.Lock()
		deferred := c.deferred
		c.deferred = nil
		c.deferredMu.Unlock()
		if len(deferred) == 0 {
			return
		}
		for _, free := range deferred {
			free()
		}
	}
}

// ScheduleCleanup makes sure that another cleanup pass will start. It never blocks.
func (d *Device) ScheduleCleanup() {
	c := &d.cleanup
	if c.scheduled.Load() || c.scheduled.Swap(true) {
		return
	}
	time.AfterFunc(cleanupInterval, func() {
		c.passMu.Lock()
		defer c.passMu.Unlock()
		c.scheduled.Store(false)
		if untilExit() > 0 || d.cleanupPass(keepIdle) {
			d.ScheduleCleanup()
		}
	})
}

// cleanupPass makes one pass, in which pooled blocks expire after maxIdle, and reports whether another is needed.
// The caller holds passMu.
func (d *Device) cleanupPass(maxIdle time.Duration) (more bool) {
	running := (d.cleanup.liveLists.Load() > 0 || d.hasPeerWait()) && d.Check() == nil
	if running {
		d.reclaim()
	}
	clients := d.currentClients()
	if len(clients) > 0 || running {
		freed := d.sweepExports()
		for _, c := range clients {
			if c.SweepMappings(freed) {
				more = true
			}
		}
	}
	if len(clients) > 0 && d.hasExports() {
		more = true
	}
	for _, p := range []*pool{&d.pinned, &d.caches} {
		expired, left := p.trim(maxIdle)
		for _, b := range expired {
			d.Defer(b.free)
		}
		more = more || left
	}
	if d.hasDeferred() && !slices.ContainsFunc(clients, Client.MayBeReplaying) {
		d.ifNoPeerWait(d.runDeferred)
	}
	return more || running || d.hasPeerWait() || d.hasDeferred()
}

// flush frees all that operations have finished with, and waits for that. If ctx ends first, later passes do the rest.
func (d *Device) flush(ctx context.Context) error {
	flushed := make(chan struct{})
	go func() { // a free cannot be cancelled, and waits for the program's own kernels however long they take
		defer close(flushed)
		for ctx.Err() == nil && !d.tryFlush() {
			time.Sleep(time.Millisecond)
		}
	}()
	select {
	case <-flushed:
	case <-ctx.Done():
	}
	return ctx.Err()
}

func (d *Device) tryFlush() (flushed bool) {
	d.cleanup.passMu.Lock()
	defer d.cleanup.passMu.Unlock()
	idle := !d.hasPeerWait() && (d.Err() != nil || !d.reclaim())
	d.cleanupPass(0)
	return idle && d.ifNoPeerWait(d.runDeferred)
}

// Settle finishes all cleanup on each GPU that has no client. Nothing calls the driver for those GPUs
// afterwards, so the program may reset them or exit. It waits for their streams until ctx ends.
func Settle(ctx context.Context) {
	all := openDevices()
	// Pinned memory belongs to all GPUs, so a stream that waits on one of them could block a free on any other.
	blocksFrees := func(d *Device) bool { return d.hasPeerWait() && len(d.currentClients()) > 0 }
	if untilExit() > 0 || slices.ContainsFunc(all, blocksFrees) {
		return
	}
	for _, d := range all {
		if len(d.currentClients()) == 0 {
			_ = d.flush(ctx) // the caller has ended its communicator either way
		}
	}
}
