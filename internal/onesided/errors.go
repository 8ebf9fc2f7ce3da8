package onesided

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti"
)

// Errors to test for with [errors.Is]. A bad argument is [tutti.ErrInvalidArgument].
var (
	// ErrUnknownRegion says that the peer offers no region of that name.
	ErrUnknownRegion = errors.New("unknown region")
	// ErrOutOfBounds is a range, block or layer outside a region or a grant.
	ErrOutOfBounds = errors.New("out of bounds")
	// ErrReadOnly is a push through a handle that allows only pulls.
	ErrReadOnly = errors.New("read-only")
	// ErrRevoked says that an owner has taken the memory back.
	ErrRevoked = errors.New("revoked")
	// ErrStale is a handle whose agent is gone, or whose name now stands for another region. Look it up again.
	ErrStale = errors.New("stale handle")
	// ErrBacklog says that the peer has too many notifications that it has not read.
	ErrBacklog = errors.New("too many unread notifications")
	// ErrNotLinked says that there is no link to the peer, or that it has ended.
	ErrNotLinked = errors.New("not linked")
	// ErrUnconfirmed comes with the cause of a failed push whose target has not said that it
	// has stopped. What was sent may still land there, until the target's owner revokes it.
	ErrUnconfirmed = errors.New("the peer has not confirmed the end")
	// ErrClosed follows [Agent.Close].
	ErrClosed = errors.New("agent closed")
)

// errCancelled is the target's answer to an abort.
var errCancelled = errors.New("cancelled")

// refusals are the errors that travel, by their index.
var refusals = []error{nil, ErrUnknownRegion, ErrOutOfBounds, ErrReadOnly, ErrRevoked, ErrStale, ErrBacklog, errCancelled, errPeerFailed}

var errPeerFailed = errors.New("the peer could not do it")

func refusalCode(err error) int {
	if code := slices.IndexFunc(refusals, func(kind error) bool { return errors.Is(err, kind) }); code >= 0 {
		return code
	}
	return len(refusals) - 1
}

// described is an error of some kinds, in words of its own.
type described struct {
	words string
	kinds []error
}

func (d *described) Error() string   { return d.words }
func (d *described) Unwrap() []error { return d.kinds }

func describe(words string, kinds ...error) error { return &described{words, kinds} }

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", tutti.ErrInvalidArgument, fmt.Sprintf(format, args...))
}

var errNilContext = invalid("the context is nil")

// during names the call that an error ended.
func during(err error, format string, args ...any) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("transfer: %s: %w", fmt.Sprintf(format, args...), err)
}
