package exec

import (
	"context"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// Usage returns the bytes of device memory that Suspend would free, and those that it would keep.
func (x *Executor) Usage() (releasable, kept int) {
	if x.hasWindow() {
		releasable = windowSize
	}
	if ring := x.memory.ring.Load(); ring != nil && ring.onDevice != nil {
		releasable += len(ring.onDevice.Bytes)
	}
	if x.graphs.any() {
		return 0, gpu.KeptBytes + releasable
	}
	return releasable, gpu.KeptBytes
}

// Suspend waits until no stream of the GPU waits for a peer. It then unmaps the peers' buffers, and gives back the window
// and the ring unless a graph needs them. It gives up if stop returns an error. The rank must start nothing until Resume.
func (x *Executor) Suspend(ctx context.Context, stop func() error) error {
	return x.device.Suspend(ctx, stop, func() {
		if x.graphs.any() {
			return
		}
		x.inLockstep.Store(false)
		x.plans.clear() // its templates have the windows' addresses
		x.memory.allocMu.Lock()
		defer x.memory.allocMu.Unlock()
		x.mu.Lock()
		defer x.mu.Unlock()
		if x.paths.lockstep && !x.closed {
			x.self.shared.control.Followed.Store(0) // as the kernels' count of replays will be, in the next window
		}
		x.releaseRingAndPeers()
		x.memory.suspended = true // the cleanup passes go on from here
		x.device.ScheduleCleanup()
	})
}

// finishSuspension frees the window of a suspended rank, and reports false if that must wait. A peer on the fast path may have
// queued kernels with its address, so there it waits until all peers have suspended too. The caller holds x.mu.
func (x *Executor) finishSuspension() bool {
	if !x.memory.suspended || x.self.window == nil {
		return true
	}
	shared := x.self.shared
	if x.paths.lockstep && shared.windowUsers.Load() > 0 {
		return false
	}
	id := shared.windowID.Swap(0)
	if x.paths.lockstep && shared.windowUsers.Load() > 0 {
		shared.windowID.Store(id)
		return false
	}
	x.freeOwnWindow()
	return true
}

// Resume ends a suspension. If the rank had a window, it allocates that again, so that a lack of memory shows now.
func (x *Executor) Resume(hadWindow bool) error {
	x.mu.Lock()
	x.memory.suspended = false
	x.mu.Unlock()
	return x.allocate(needs{window: hadWindow})
}
