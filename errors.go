package tutti

import (
	"errors"

	"github.com/tutti-ccl/tutti/internal/failure"
)

// Errors to test for with [errors.Is].
var (
	// ErrInvalidArgument is a bad argument or setting. The call had no effect.
	ErrInvalidArgument = failure.ErrInvalidArgument
	// ErrInvalidUsage is a job that cannot work as it is set up.
	ErrInvalidUsage = failure.ErrInvalidUsage
	// ErrMismatch is a call that differs between ranks. The message shows both.
	ErrMismatch = failure.ErrMismatch
	// ErrAborted follows Abort: this rank's, or within a [PeerError] a peer's.
	ErrAborted = failure.ErrAborted
	// ErrClosed follows Close: this rank's, or within a [PeerError] that of a peer that was still needed.
	ErrClosed = failure.ErrClosed
	// ErrEvicted says that the other ranks have gone on without this one. It can only close, and join anew.
	ErrEvicted = failure.ErrEvicted
)

// PeerError says which rank failed a communicator, and how.
type PeerError struct {
	Rank int
	Host string
	Op   string // the operation that ended here, such as "AllReduce"; empty if there was none
	Seq  uint64 // its number, from 1; Send and Recv are numbered apart from collectives
	Err  error
}

func (e *PeerError) Error() string { return (*failure.PeerError)(e).Error() }

func (e *PeerError) Unwrap() error { return e.Err }

// WaitError says which ranks had not arrived when a context ended. If the
// context was a peer's, it comes within a [PeerError] that names that peer.
type WaitError struct {
	Absent []int
	Err    error // the context's error
}

func (e *WaitError) Error() string { return (*failure.WaitError)(e).Error() }

func (e *WaitError) Unwrap() error { return e.Err }

// public returns an error of the runtime's with this package's PeerError and WaitError in
// place of the runtime's own, at any depth. The runtime cannot import this package, and
// aliases would take the two types out of its documentation and its API record.
func public(err error) error {
	if err == nil {
		return nil
	}
	return translate(err)
}

func translate(err error) error {
	_, hasPeer := errors.AsType[*failure.PeerError](err)
	_, hasWait := errors.AsType[*failure.WaitError](err)
	if !hasPeer && !hasWait {
		return err
	}
	switch e := err.(type) { //nolint:errorlint // it rebuilds the chain, one link at a time
	case *failure.PeerError:
		peer := PeerError(*e)
		peer.Err = translate(e.Err)
		return &peer
	case *failure.WaitError:
		return (*WaitError)(e)
	case interface{ Unwrap() []error }:
		var causes []error
		for _, cause := range e.Unwrap() {
			causes = append(causes, translate(cause))
		}
		return &joinedError{err.Error(), causes}
	}
	return &wrappedError{err.Error(), translate(errors.Unwrap(err))}
}

// wrappedError and joinedError stand in for an error that wraps one that has been translated.
type (
	wrappedError struct {
		text  string
		cause error
	}
	joinedError struct {
		text   string
		causes []error
	}
)

func (e *wrappedError) Error() string  { return e.text }
func (e *wrappedError) Unwrap() error  { return e.cause }
func (e *joinedError) Error() string   { return e.text }
func (e *joinedError) Unwrap() []error { return e.causes }
