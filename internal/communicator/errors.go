package communicator

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
)

var errNilContext = errors.New("the context is nil")

// errorContext is where a failure is seen from.
type errorContext struct {
	rank   int
	hostOf func(rank int) string // empty if unknown
	op     string
	seq    uint64
	ended  error // the error of the operation's own context
}

func (v errorContext) during(r operation.Record) errorContext {
	if r.Kind != operation.None {
		v.op, v.seq = r.Kind.String(), r.Seq
	}
	return v
}

// local reports an error that is not laid at a peer's door, and where the ranks that it names are.
func (v errorContext) local(err error, named ...int) error {
	const shown = 4
	where := fmt.Sprintf("rank %d", v.rank)
	if v.op != "" {
		where = failure.OperationName(v.op, v.seq) + " on " + where
	}
	var hosts []string
	for _, rank := range named[:min(len(named), shown)] {
		if host := v.hostOf(rank); host != "" {
			hosts = append(hosts, fmt.Sprintf("rank %d is on %s", rank, host))
		}
	}
	if hosts != nil {
		return fmt.Errorf("tutti: %s: %w (%s)", where, err, strings.Join(hosts, ", "))
	}
	return fmt.Errorf("tutti: %s: %w", where, err)
}

// explain turns a failure into this rank's error.
func (v errorContext) explain(n *failure.Notice) error {
	own := n.Rank == v.rank
	var cause error
	switch n.Cause {
	case failure.Mismatched:
		return v.local(fmt.Errorf("%w: %s", failure.ErrMismatch, n.Detail), n.Other, n.Rank)
	case failure.Cancelled, failure.TimedOut:
		wait := &failure.WaitError{Absent: append([]int(nil), n.Absent...), Err: context.DeadlineExceeded}
		switch {
		case v.ended != nil:
			wait.Err, own = v.ended, true
		case n.Cause == failure.Cancelled:
			wait.Err = context.Canceled
		}
		if own && v.ended == nil {
			return v.local(fmt.Errorf("a call on this rank gave up: %w", wait), n.Absent...)
		} else if own {
			return v.local(wait, n.Absent...)
		}
		cause = fmt.Errorf("it gave up: %w", wait)
	case failure.Aborted:
		cause = failure.ErrAborted
	case failure.Closed:
		cause = fmt.Errorf("%w while it was still needed", failure.ErrClosed)
	case failure.Repairing:
		cause = errors.New("it called Repair")
	case failure.GPUFailed:
		cause = failure.ErrGPU
	case failure.OutOfDescriptors:
		cause = errors.New("it is out of file descriptors")
	case failure.Died:
		cause, own = errors.New("it died"), false
	case failure.Silent:
		cause, own = errors.New("it is silent"), false
	default:
		cause, own = errors.New("it cannot be reached"), false
	}
	if n.Detail != "" {
		cause = fmt.Errorf("%w: %s", cause, n.Detail)
	}
	if own {
		return v.local(cause)
	}
	return &failure.PeerError{Rank: n.Rank, Host: v.hostOf(n.Rank), Op: v.op, Seq: v.seq, Err: cause}
}

// renamed lays the error of an operation that the library ran at the door of the call that the user made.
func renamed(err error, where string) error {
	if peer, ok := errors.AsType[*failure.PeerError](err); ok {
		peer.Op, peer.Seq = where, 0
		return err
	}
	return fmt.Errorf("tutti: %s begins with an AllGather: %w", where, err)
}

// errorContext returns the context for this rank's errors in a call, whose name may be empty.
func (c *Communicator) errorContext(call string) errorContext {
	return errorContext{rank: c.rank, op: call, hostOf: func(rank int) string {
		if rank < 0 || rank >= len(c.peers) {
			return ""
		}
		return c.peers[rank].Name
	}}
}

// closedError is the error of a call that comes after Close or Abort.
func (c *Communicator) closedError() error {
	if n := c.engine.Failure(); n != nil && n.Cause == failure.Aborted && n.Rank == c.rank {
		return c.errorContext("").local(failure.ErrAborted)
	}
	return c.errorContext("").local(failure.ErrClosed)
}
