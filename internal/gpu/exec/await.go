package exec

import (
	"context"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/gpu"
)

// The engine cannot know of a replay before its stream reaches it. So whatever must come after the graphs that the program
// has launched asks the driver about the events that those graphs record.

// HasGraphs reports whether a graph may hold operations of this rank.
func (x *Executor) HasGraphs() bool { return x.users.Load() > 1 }

// AwaitReplays waits until all the replays that have been launched have run. It reports false if ctx ends first.
// A failure of the communicator also ends the wait.
func (x *Executor) AwaitReplays(ctx context.Context) bool {
	return x.await(ctx, (*gpu.Sequence).AllEnded)
}

// AwaitReplayedCollectives is AwaitReplays for a collective that no stream orders. It does not wait for messages, but it
// does wait until the engine has been given the replays.
func (x *Executor) AwaitReplayedCollectives(ctx context.Context) bool {
	return x.await(ctx, func(s *gpu.Sequence) bool { return s.Ended() && x.logIsFollowed() })
}

func (x *Executor) logIsFollowed() bool {
	x.graphs.mu.Lock()
	defer x.graphs.mu.Unlock()
	return !x.paths.lockstep || x.nextLogEntry().Load() == 0
}

func (x *Executor) await(ctx context.Context, hasEnded func(*gpu.Sequence) bool) bool {
	const pollInterval = 200 * time.Microsecond
	sequence := x.sequence.Load()
	if sequence == nil || !x.graphs.any() || x.checkUsable() != nil || x.addUser() != nil {
		return true
	}
	asking, stopAsking := context.WithCancel(ctx)
	defer stopAsking()
	ended := make(chan struct{})
	go func() { // the question may block in the driver for as long as a failure holds a stream
		defer x.dropUser()
		for ; asking.Err() == nil; time.Sleep(pollInterval) {
			if hasEnded(sequence) {
				close(ended)
				return
			}
		}
	}()
	for x.checkUsable() == nil {
		select {
		case <-ended:
			return true
		case <-ctx.Done():
			return false
		case <-time.After(pollInterval):
		}
	}
	return true
}

// MayBeReplaying implements gpu.Client. A graph can be launched just after the question. That does harm only if its replay
// waits for a later launch in this process, as it always does when a peer is in this process too.
func (x *Executor) MayBeReplaying() bool {
	sequence := x.sequence.Load()
	if sequence == nil || !x.graphs.any() {
		return false
	}
	sharesProcess := func(p *peer) bool { return p != x.self && !x.needsIPC(p) }
	return slices.ContainsFunc(x.peers, sharesProcess) || !sequence.AllEnded()
}
