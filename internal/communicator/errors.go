package communicator

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/topo"
)

var errNilContext = errors.New("the context is nil")

// errorContext is where a failure is seen from: on which rank, and in which call.
// All ranks get the same failure.Notice, and each turns it into its own error by way of this.
type errorContext struct {
	rank  int
	op    string // the call or operation, or empty if there is none
	seq   uint64 // the operation's number, or 0
	ended error  // the error of the call's own context, if that has ended

	peers topo.PeerTable // names the ranks' hosts; nil if the rank has no communicator yet
	// extraHost is the host of one rank that may not be in peers, or empty.
	extraRank int
	extraHost string
}

// errorContext returns the context for this rank's errors in a call, whose name may be empty.
func (c *Communicator) errorContext(call string) errorContext {
	return errorContext{rank: c.rank, op: call, peers: c.peers}
}

// during returns the context for an error in an operation, if the record is of one.
func (e errorContext) during(r operation.Record) errorContext {
	if r.Kind != operation.None {
		e.op, e.seq = r.Kind.String(), r.Seq
	}
	return e
}

// hostOf returns the name of a rank's host, or "" if that is unknown.
func (e errorContext) hostOf(rank int) string {
	switch {
	case rank >= 0 && rank < len(e.peers):
		return e.peers[rank].Name
	case rank == e.extraRank:
		return e.extraHost
	}
	return ""
}

// local returns an error that blames no peer. It adds the hosts of the first few ranks that err names.
func (e errorContext) local(err error, named ...int) error {
	const shown = 4
	where := fmt.Sprintf("rank %d", e.rank)
	if e.op != "" {
		where = failure.OperationName(e.op, e.seq) + " on " + where
	}
	var hosts []string
	for _, rank := range named[:min(len(named), shown)] {
		if host := e.hostOf(rank); host != "" {
			hosts = append(hosts, fmt.Sprintf("rank %d is on %s", rank, host))
		}
	}
	if hosts != nil {
		return fmt.Errorf("tutti: %s: %w (%s)", where, err, strings.Join(hosts, ", "))
	}
	return fmt.Errorf("tutti: %s: %w", where, err)
}

// explain turns a failure into this rank's error, which is a *failure.PeerError if another rank is to blame.
func (e errorContext) explain(n *failure.Notice) error {
	own := n.Rank == e.rank
	var cause error
	switch n.Cause {
	case failure.Mismatched:
		return e.local(fmt.Errorf("%w: %s", failure.ErrMismatch, n.Detail), n.Other, n.Rank)
	case failure.Cancelled, failure.TimedOut:
		wait := &failure.WaitError{Absent: append([]int(nil), n.Absent...), Err: context.DeadlineExceeded}
		if e.ended != nil {
			wait.Err = e.ended
			return e.local(wait, n.Absent...)
		}
		if n.Cause == failure.Cancelled {
			wait.Err = context.Canceled
		}
		if own {
			return e.local(fmt.Errorf("a call on this rank gave up: %w", wait), n.Absent...)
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

	// The rest is what other ranks say of a rank, so it is a PeerError even on that rank.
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
		return e.local(cause)
	}
	return &failure.PeerError{Rank: n.Rank, Host: e.hostOf(n.Rank), Op: e.op, Seq: e.seq, Err: cause}
}

// closedError is the error of a call that comes after Close or Abort.
func (c *Communicator) closedError() error {
	if n := c.engine.Failure(); n != nil && n.Cause == failure.Aborted && n.Rank == c.rank {
		return c.errorContext("").local(failure.ErrAborted)
	}
	return c.errorContext("").local(failure.ErrClosed)
}

// usageError is the error of a call that cannot work as the program has made it.
func (c *Communicator) usageError(call, detail string) error {
	return c.errorContext(call).local(fmt.Errorf("%w: %s", failure.ErrInvalidUsage, detail))
}

// mismatchError is the error of a call whose arguments differ from those of another rank.
func (c *Communicator) mismatchError(call string, other int, format string, args ...any) error {
	return c.errorContext(call).local(fmt.Errorf("%w: %s", failure.ErrMismatch, fmt.Sprintf(format, args...)), other)
}
