package tutti

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// Errors to test for with [errors.Is].
var (
	// ErrInvalidArgument is a bad argument or setting. The call had no effect.
	ErrInvalidArgument = errors.New("invalid argument")
	// ErrInvalidUsage is a job that cannot work as it is set up.
	ErrInvalidUsage = errors.New("invalid usage")
	// ErrMismatch is a call that differs between ranks. The message shows both.
	ErrMismatch = errors.New("mismatched calls")
	// ErrAborted follows Abort: this rank's, or within a [PeerError] a peer's.
	ErrAborted = errors.New("communicator aborted")
	// ErrClosed follows Close: this rank's, or within a [PeerError] that of a peer that was still needed.
	ErrClosed = errors.New("communicator closed")
	// ErrEvicted says that the other ranks have gone on without this one. It can only close, and join anew.
	ErrEvicted = errors.New("evicted from the group")
)

// PeerError says which rank failed a communicator, and how.
type PeerError struct {
	Rank int
	Host string
	Op   string // the operation that ended here, such as "AllReduce"; empty if there was none
	Seq  uint64 // its number, from 1; Send and Recv are numbered apart from collectives
	Err  error
}

func (e *PeerError) Error() string {
	during := ""
	if e.Op != "" {
		during = operationName(e.Op, e.Seq) + ": "
	}
	if e.Host == "" {
		return fmt.Sprintf("tutti: %srank %d: %v", during, e.Rank, e.Err)
	}
	return fmt.Sprintf("tutti: %srank %d on %s: %v", during, e.Rank, e.Host, e.Err)
}

func (e *PeerError) Unwrap() error { return e.Err }

// WaitError says which ranks had not arrived when a context ended. If the
// context was a peer's, it comes within a [PeerError] that names that peer.
type WaitError struct {
	Absent []int
	Err    error // the context's error
}

func (e *WaitError) Error() string {
	const shown = 32
	switch n := len(e.Absent); {
	case n == 0:
		return fmt.Sprintf("%v with no rank known to be absent", e.Err)
	case n == 1:
		return fmt.Sprintf("%v while waiting for rank %d", e.Err, e.Absent[0])
	case n > shown:
		return fmt.Sprintf("%v while waiting for ranks %v and %d more", e.Err, e.Absent[:shown], n-shown)
	}
	return fmt.Sprintf("%v while waiting for ranks %v", e.Err, e.Absent)
}

func (e *WaitError) Unwrap() error { return e.Err }

func operationName(op string, seq uint64) string {
	if seq == 0 {
		return op
	}
	return fmt.Sprintf("%s #%d", op, seq)
}

func invalid(where string, err error) error {
	return fmt.Errorf("tutti: %s: %w: %w", where, ErrInvalidArgument, err)
}

var errNilContext = errors.New("the context is nil")

// viewpoint is where a failure is seen from.
type viewpoint struct {
	rank   int
	hostOf func(rank int) string // empty if unknown
	op     string
	seq    uint64
	ended  error // the error of the operation's own context
}

func (v viewpoint) during(r operation.Record) viewpoint {
	if r.Kind != operation.None {
		v.op, v.seq = r.Kind.String(), r.Seq
	}
	return v
}

// local reports an error that is not laid at a peer's door, and where the ranks that it names are.
func (v viewpoint) local(err error, named ...int) error {
	const shown = 4
	where := fmt.Sprintf("rank %d", v.rank)
	if v.op != "" {
		where = operationName(v.op, v.seq) + " on " + where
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
func (v viewpoint) explain(n *failure.Notice) error {
	own := n.Rank == v.rank
	var cause error
	switch n.Cause {
	case failure.Mismatched:
		return v.local(fmt.Errorf("%w: %s", ErrMismatch, n.Detail), n.Other, n.Rank)
	case failure.Cancelled, failure.TimedOut:
		wait := &WaitError{Absent: append([]int(nil), n.Absent...), Err: context.DeadlineExceeded}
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
		cause = ErrAborted
	case failure.Closed:
		cause = fmt.Errorf("%w while it was still needed", ErrClosed)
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
	return &PeerError{Rank: n.Rank, Host: v.hostOf(n.Rank), Op: v.op, Seq: v.seq, Err: cause}
}

// renamed lays the error of an operation that the library ran at the door of the call that the user made.
func renamed(err error, where string) error {
	if peer, ok := errors.AsType[*PeerError](err); ok {
		peer.Op, peer.Seq = where, 0
		return err
	}
	return fmt.Errorf("tutti: %s begins with an AllGather: %w", where, err)
}
