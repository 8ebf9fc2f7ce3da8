package communicator

import (
	"context"
	"errors"
	"sync"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// shrinkQueue runs a communicator's Shrinks to one list of members, one at a time and in the order of their calls.
//
// A Shrink exchanges nothing on its parent, so ranks can tell its child from others only by counting. They count the
// children that were made, since all ranks get a child or none does, whereas a rank may fail alone any number of times.
type shrinkQueue struct {
	mu   sync.Mutex
	last *shrinkTurn // nil unless a call is in progress; mu guards it

	// The call whose turn it is reads and writes these.
	made     uint64 // children so far
	attempts uint64 // this rank's tries to make the next child
}

// shrinkTurn is one call's place in the queue.
type shrinkTurn struct {
	before *shrinkTurn   // nil if no call was in progress when this one came
	ended  chan struct{} // closed once this call and all before it have ended
	failed bool          // the call failed; set before ended is closed
}

var errEarlierShrink = errors.New("an earlier Shrink with the same list failed while this one waited for it: call both again")

func (q *shrinkQueue) enter() *shrinkTurn {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.last = &shrinkTurn{before: q.last, ended: make(chan struct{})}
	return q.last
}

// await returns once the calls before this one have ended. If the last of them failed, this one must not
// run either: the other ranks would take it for a second try at that one.
func (t *shrinkTurn) await(ctx context.Context) error {
	if t.before == nil {
		return nil
	}
	select {
	case <-t.before.ended:
	case <-ctx.Done():
		return &failure.WaitError{Err: ctx.Err()}
	}
	if t.before.failed {
		return errEarlierShrink
	}
	return nil
}

// leave gives the turn to the next call. A call that gave up while it waited does so when those before it have ended.
func (q *shrinkQueue) leave(t *shrinkTurn, failed bool) {
	end := func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.last == t {
			q.last = nil
		}
		t.before = nil
		t.failed = failed
		close(t.ended)
	}
	if t.before == nil || operation.Ended(t.before.ended) {
		end()
		return
	}
	go func() {
		<-t.before.ended
		end()
	}()
}
