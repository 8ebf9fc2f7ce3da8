package onesided

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/failure"
)

// The errors that package transfer exports, and documents.
var (
	ErrUnknownRegion = errors.New("unknown region")
	ErrOutOfBounds   = errors.New("out of bounds")
	ErrReadOnly      = errors.New("read-only")
	ErrRevoked       = errors.New("revoked")
	ErrStale         = errors.New("stale handle")
	ErrBacklog       = errors.New("too many unread notifications")
	ErrNotLinked     = errors.New("not linked")
	ErrUnconfirmed   = errors.New("the peer has not confirmed the end")
	ErrClosed        = errors.New("agent closed")
)

// errCancelled is the target's answer to an abort.
var errCancelled = errors.New("cancelled")

// wireErrors are the errors that a peer can be told of. Each travels as its index, so the order is part of the wire format.
var wireErrors = []error{
	nil, ErrUnknownRegion, ErrOutOfBounds, ErrReadOnly, ErrRevoked, ErrStale, ErrBacklog, errCancelled, errPeerFailed,
}

var errPeerFailed = errors.New("the peer could not do it")

// wireErrorCode returns the index of an error's kind in wireErrors, or that of errPeerFailed if it has none there.
func wireErrorCode(err error) int {
	if code := slices.IndexFunc(wireErrors, func(kind error) bool { return errors.Is(err, kind) }); code >= 0 {
		return code
	}
	return len(wireErrors) - 1
}

// kindError is an error with a message of its own, which matches each of some sentinel errors.
type kindError struct {
	message string
	kinds   []error
}

func (d *kindError) Error() string   { return d.message }
func (d *kindError) Unwrap() []error { return d.kinds }

func errorOfKind(words string, kinds ...error) error { return &kindError{words, kinds} }

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", failure.ErrInvalidArgument, fmt.Sprintf(format, args...))
}

var errNilContext = invalid("the context is nil")

// inCall adds the name of the API call to its error. It returns nil for nil.
func inCall(err error, format string, args ...any) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("transfer: %s: %w", fmt.Sprintf(format, args...), err)
}
