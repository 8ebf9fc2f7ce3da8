package exec

import (
	"errors"
	"sync"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// holds tracks the streams that a communicator's failure has stopped. Work that is queued behind a failed operation
// would take its destination for a result, so the stream stays where it is until the program aborts the communicator.
//
// Releasing a stream never calls the driver, which may be locked by a thread that waits for that very stream.
type holds struct {
	mu       sync.Mutex // guards the fields below
	released bool       // ReleaseStreams has been called, so nothing is held any more
	releases []func()   // each releases a held stream
	latch    *gpu.Latch // holds the streams of calls that could not be queued; nil until there is such a call
}

// holdsStreams reports whether a failure holds streams. The caller holds x.holds.mu.
func (x *Executor) holdsStreams() bool { return !x.holds.released && !x.config.Transactional }

// The first hold of a communicator logs one of these warnings.
const (
	operationHeld = "tutti: an operation has failed, so its CUDA stream is held until the communicator is aborted"
	graphsHeld    = "tutti: the communicator has failed, so the stream of any graph that uses it is held until it is aborted"
)

// hold keeps a stream stopped, by postponing the function that releases it until ReleaseStreams.
func (x *Executor) hold(warning string, release func()) {
	h := &x.holds
	h.mu.Lock()
	holding := x.holdsStreams()
	first := holding && len(h.releases) == 0
	if holding {
		h.releases = append(h.releases, release)
	}
	h.mu.Unlock()

	if !holding {
		gpu.UnlessExiting(release)
		return
	}
	x.device.NotifyHold()
	if cause := x.config.Failure(); first && cause != nil {
		x.config.Log.Warn(warning, "rank", x.config.Rank, "cause", x.config.Explain(cause))
	}
}

// ReleaseStreams releases the streams of failed operations, and reports whether any was held. No later failure holds one.
func (x *Executor) ReleaseStreams() (held bool) {
	h := &x.holds
	h.mu.Lock()
	releases := h.releases
	h.releases = nil
	h.released = true
	h.mu.Unlock()
	for _, release := range releases {
		gpu.UnlessExiting(release)
	}
	return len(releases) > 0
}

// holdUnqueued holds the streams of a call that failed before it had queued its waits there.
// It runs on the caller's goroutine, and allocates nothing on the GPU.
func (x *Executor) holdUnqueued(streams []gpu.Stream) {
	latch, isNew, err := x.sharedLatch()
	if isNew {
		x.device.BeginPeerWait()
		x.hold(operationHeld, func() {
			latch.Open()
			x.device.EndPeerWait()
		})
	}
	if latch != nil {
		for _, stream := range streams {
			err = errors.Join(err, latch.Hold(stream))
		}
	}
	if err != nil && x.device.Check() == nil { // a broken GPU runs nothing anyway
		x.config.Log.Warn("tutti: cannot hold the CUDA stream of a failed operation", "rank", x.config.Rank, "reason", err)
	}
}

// sharedLatch returns the executor's one latch, which it makes on first use, or nil if a failure holds no streams.
func (x *Executor) sharedLatch() (latch *gpu.Latch, isNew bool, err error) {
	h := &x.holds
	h.mu.Lock()
	defer h.mu.Unlock()
	if !x.holdsStreams() {
		return nil, false, nil
	}
	if h.latch != nil {
		return h.latch, false, nil
	}
	h.latch, err = x.device.NewLatch()
	return h.latch, err == nil, err
}
