package tutti

import (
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

// PeerError says which rank failed a communicator, and how. It unwraps to its Err. Its fields are:
//
//	Rank int    // the rank that failed it
//	Host string // that rank's host
//	Op   string // the operation that ended here, such as "AllReduce"; empty if there was none
//	Seq  uint64 // its number, from 1; Send and Recv are numbered apart from collectives
//	Err  error  // the cause
type PeerError = failure.PeerError

// WaitError says which ranks had not arrived when a context ended. If the
// context was a peer's, it comes within a [PeerError] that names that peer.
// It unwraps to its Err. Its fields are:
//
//	Absent []int // the ranks that had not arrived
//	Err    error // the context's error
type WaitError = failure.WaitError
