package communicator

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/recorder"
)

// agreeing is how far a rank has got in its communicator's series of agreements.
type agreeing struct {
	mu       sync.Mutex // is held for the whole of a call, and guards the rest
	answered uint64     // the agreements whose outcome a call has returned
	voted    bool       // a call has voted in the next agreement, and then given up
	vote     bool       // that call's vote
}

// Agree reports whether every member passed true. The votes go through the monitor, so it works if c has failed.
func (c *Communicator) Agree(ctx context.Context, ok bool) (bool, error) {
	if ctx == nil {
		return false, failure.Invalid("Agree", errNilContext)
	}
	ctx, done := c.whileOpen(ctx)
	defer done()
	a := &c.agreeing
	if !a.mu.TryLock() {
		return false, c.usageError("Agree", "another call of Agree is in progress")
	}
	defer a.mu.Unlock()
	if err := c.checkMayVote("Agree"); err != nil {
		return false, err
	}
	if a.voted && a.vote != ok {
		return false, failure.Invalid("Agree", fmt.Errorf("the last call voted %v and gave up, so this one must too", a.vote))
	}
	if !a.voted {
		// The agreement takes a place in the call history, so that a rank which is in another collective finds a mismatch.
		placeholder := make([]operation.Checked, 1)
		placeholder[0].Kind = operation.Agree
		c.reportLaunched()
		c.engine.Start(context.Background(), engine.NewRequest(placeholder), 0)
	}
	c.agreeingSince.Store(int64(recorder.Now()))
	defer c.agreeingSince.Store(0)
	outcome, err := c.monitor.Decide(ctx, member.Agreement, monitor.Creation+a.answered+1, ok, "")
	if !outcome.Yes || err != nil {
		c.syncFailure()
	}
	a.voted, a.vote = err != nil, ok
	if err != nil {
		return false, c.undecided("Agree", member.Agreement, err)
	}
	a.answered++
	return outcome.Yes, nil
}

// checkMayVote returns why this rank may take no part in an agreement or a repair, or nil if it may.
func (c *Communicator) checkMayVote(call string) error {
	switch {
	case c.open.Err() != nil:
		return c.closedError()
	case c.inDoubt.Load():
		const reason = "it lost touch while a new communicator was being made, which the others may have"
		return c.errorContext(call).local(fmt.Errorf("%w: %s", failure.ErrEvicted, reason))
	}
	return nil
}

// undecided returns the caller's error for a wait that ended without a
// decision. If the caller gave up, it fails the communicator.
func (c *Communicator) undecided(call string, topic member.Topic, err error) error {
	switch {
	case c.open.Err() != nil:
		return c.closedError()
	case errors.Is(err, monitor.ErrEvicted):
		return c.errorContext(call).local(failure.ErrEvicted)
	}
	absent := c.monitor.Absent(topic)
	c.fail(&failure.Notice{Cause: failure.CauseOf(err), Rank: c.rank, Absent: absent})
	return c.errorContext(call).local(&failure.WaitError{Absent: absent, Err: err}, absent...)
}
