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

// agreeing is a rank's place among its communicator's agreements.
type agreeing struct {
	turn     sync.Mutex // held during a call
	answered uint64
	voted    bool // in the next one, by a call that gave up
	vote     bool
}

// Agree reports whether every member passed true. All that get an answer get the
// same one, whoever dies meanwhile. It works if c has failed, and a member that
// has died, closed, gone silent or called [Comm.Repair] counts as false.
// While c works, it has its place among the collectives: a rank that is in another
// one gets [failure.ErrMismatch], and can then come here.
//
// It needs more than half of the members that have neither closed nor died; of
// exactly half, the side with the lowest such rank. A minority waits until ctx
// ends, or returns [failure.ErrEvicted] on learning that it was repaired away.
//
// A call whose ctx ends fails c, but has voted. The next call waits for that
// same answer, and must pass the same value.
func (c *Communicator) Agree(ctx context.Context, ok bool) (bool, error) {
	if ctx == nil {
		return false, failure.Invalid("Agree", errNilContext)
	}
	ctx, done := c.whileOpen(ctx)
	defer done()
	a := &c.agreeing
	if !a.turn.TryLock() {
		return false, c.errorContext("Agree").local(fmt.Errorf("%w: another call of Agree is in progress", failure.ErrInvalidUsage))
	}
	defer a.turn.Unlock()
	if err := c.standing("Agree"); err != nil {
		return false, err
	}
	if a.voted && a.vote != ok {
		return false, failure.Invalid("Agree", fmt.Errorf("the last call voted %v and gave up, so this one must too", a.vote))
	}
	if !a.voted {
		place := engine.NewRequest()
		place.Add().Kind = operation.Agree
		c.engine.Start(context.Background(), place)
	}
	c.agreeingSince.Store(int64(recorder.Now()))
	defer c.agreeingSince.Store(0)
	outcome, err := c.monitor.Decide(ctx, member.Agreement, monitor.Creation+a.answered+1, ok, "")
	if !outcome.Yes || err != nil {
		c.syncFailure()
	}
	if a.voted, a.vote = err != nil, ok; err != nil {
		return false, c.undecided("Agree", member.Agreement, err)
	}
	a.answered++
	return outcome.Yes, nil
}

// standing says why this rank may take no part in a decision, if it may not.
func (c *Communicator) standing(where string) error {
	switch {
	case c.open.Err() != nil:
		return c.closedError()
	case c.inDoubt.Load():
		return c.errorContext(where).local(fmt.Errorf("%w: it lost touch while a new communicator was being made, which the others may have", failure.ErrEvicted))
	}
	return nil
}

// undecided explains the error of a wait for a decision.
func (c *Communicator) undecided(where string, topic member.Topic, err error) error {
	switch {
	case c.open.Err() != nil:
		return c.closedError()
	case errors.Is(err, monitor.ErrEvicted):
		return c.errorContext(where).local(failure.ErrEvicted)
	}
	absent := c.monitor.Absent(topic)
	c.fail(&failure.Notice{Cause: failure.CauseOf(err), Rank: c.rank, Absent: absent})
	return c.errorContext(where).local(&failure.WaitError{Absent: absent, Err: err}, absent...)
}
