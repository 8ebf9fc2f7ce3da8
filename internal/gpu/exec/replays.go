package exec

import (
	"context"
	"sync/atomic"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// replayer is the executor as the engine sees it while graphs exist. It implements engine.Replayer.
type replayer Executor

// nextLogEntry returns the oldest entry of the fast path's log that has not been followed. It is 0 if there is none.
func (x *Executor) nextLogEntry() *atomic.Uint64 {
	shared := x.self.shared
	return &shared.replays[shared.control.Followed.Load()%gpu.ReplayLogLength]
}

// replayIsNext reports whether the next collective that the GPU has run is a replay that the engine has not been given yet.
func (x *Executor) replayIsNext() bool {
	if !x.paths.lockstep {
		return false
	}
	entry := x.nextLogEntry().Load()
	return entry != 0 && uint32(entry) == x.ticks[windowTicks]
}

// NextReplay implements engine.Replayer.
func (r *replayer) NextReplay() (*engine.Request, context.Context, bool) {
	x := (*Executor)(r)
	g := &x.graphs
	g.mu.Lock()
	defer g.mu.Unlock()
	if c := x.findReplay(); c != nil {
		request, ctx := c.replay()
		return request, ctx, true
	}
	if len(g.destroyed) > 0 && (!x.paths.lockstep || x.nextLogEntry().Load() == 0) {
		x.forgetDestroyed()
	}
	g.followed = len(g.byCapture) > 0
	return nil, nil, g.followed
}

// findReplay returns a batch that a graph's stream has reached, or nil. The caller holds graphs.mu.
func (x *Executor) findReplay() *captured {
	g := &x.graphs
	if x.replayIsNext() {
		number := uint32(x.nextLogEntry().Swap(0) >> 32)
		x.self.shared.control.Followed.Add(1)
		return g.byNumber[number]
	}
	if g.announced == nil {
		return nil
	}
	if g.announcement().Load() != 0 && !x.kernelsHaveRunAhead() {
		return g.byNumber[g.announcement().Swap(0)]
	}
	// A graph reaches its batches in the order in which they were captured, so the search starts after the last find.
	for i := range g.messages {
		if at := (g.nextMessages + i) % len(g.messages); g.messages[at].worker.Arrived() {
			g.nextMessages = at + 1
			return g.messages[at]
		}
	}
	return nil
}

// replay returns the request for one replay of a batch, and its context.
func (c *captured) replay() (*engine.Request, context.Context) {
	device := c.executor.device
	ctx, cancel := context.Background(), func() {}
	if c.timeout > 0 {
		ctx, cancel = context.WithTimeout(ctx, c.timeout)
	}
	if c.worker != nil {
		c.worker.Restart()
	}
	request := engine.NewRequest(c.checked)
	c.attach(request)
	device.NotePeerWait()
	device.ScheduleCleanup() // to notice if the GPU breaks
	request.OnEnd = func(succeeded bool) {
		if !succeeded {
			c.stop() // Abandon follows, and holds or releases the stream
		} else if c.worker != nil {
			c.worker.Release()
		}
		device.EndPeerWait()
		cancel()
	}
	return request, ctx
}

// Abandon implements engine.Replayer. No replay can succeed from now on. After a failure each is held like any
// other operation, and once the streams are released each passes at once and does nothing.
func (r *replayer) Abandon(failed bool) {
	x := (*Executor)(r)
	g := &x.graphs
	g.mu.Lock()
	g.followed = false
	x.forgetDestroyed()
	anyLeft := len(g.byCapture) > 0
	if anyLeft {
		x.users.Add(1) // the graphs may be destroyed before the release
	}
	g.mu.Unlock()
	if !anyLeft {
		return
	}
	x.raiseState(gpu.Failed)
	x.device.NotePeerWait()
	if failed {
		x.hold(graphsHeld, x.releaseGraphs)
	} else {
		gpu.UnlessExiting(x.releaseGraphs)
	}
}

func (x *Executor) releaseGraphs() {
	g := &x.graphs
	g.mu.Lock()
	defer g.mu.Unlock()
	x.raiseState(gpu.Released)
	for _, graph := range g.byCapture {
		for _, c := range graph.batches {
			if c.worker != nil {
				c.worker.ReleaseForGood()
			}
		}
	}
	x.device.EndPeerWait()
	x.dropUser()
}
