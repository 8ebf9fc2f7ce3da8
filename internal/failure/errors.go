package failure

import (
	"errors"
	"fmt"
)

// The errors that package tutti exports, and documents.
var (
	ErrInvalidArgument = errors.New("invalid argument")
	ErrInvalidUsage    = errors.New("invalid usage")
	ErrMismatch        = errors.New("mismatched calls")
	ErrAborted         = errors.New("communicator aborted")
	ErrClosed          = errors.New("communicator closed")
	ErrEvicted         = errors.New("evicted from the group")
)

// PeerError says which rank failed a communicator, and how. Package tutti converts it to its own type of that name.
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
		during = OperationName(e.Op, e.Seq) + ": "
	}
	if e.Host == "" {
		return fmt.Sprintf("tutti: %srank %d: %v", during, e.Rank, e.Err)
	}
	return fmt.Sprintf("tutti: %srank %d on %s: %v", during, e.Rank, e.Host, e.Err)
}

func (e *PeerError) Unwrap() error { return e.Err }

// WaitError says which ranks had not arrived when a context ended. If the
// context was a peer's, it comes within a [PeerError] that names that peer.
// Package tutti converts it to its own type of that name.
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

// OperationName returns an operation's name for an error, with its number unless that is 0.
func OperationName(op string, seq uint64) string {
	if seq == 0 {
		return op
	}
	return fmt.Sprintf("%s #%d", op, seq)
}

// Invalid returns the error of a call that is refused for a bad argument.
func Invalid(call string, err error) error {
	return fmt.Errorf("tutti: %s: %w: %w", call, ErrInvalidArgument, err)
}
