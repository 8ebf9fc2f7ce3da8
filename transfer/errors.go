package transfer

import "github.com/tutti-ccl/tutti/internal/onesided"

// Errors to test for with [errors.Is]. A bad argument is [tutti.ErrInvalidArgument].
var (
	// ErrUnknownRegion says that the peer offers no region of that name.
	ErrUnknownRegion = onesided.ErrUnknownRegion
	// ErrOutOfBounds is a range, block or layer outside a region or a grant.
	ErrOutOfBounds = onesided.ErrOutOfBounds
	// ErrReadOnly is a push through a handle that allows only pulls.
	ErrReadOnly = onesided.ErrReadOnly
	// ErrRevoked says that an owner has taken the memory back.
	ErrRevoked = onesided.ErrRevoked
	// ErrStale is a handle whose agent is gone, or whose name now stands for another region. Look it up again.
	ErrStale = onesided.ErrStale
	// ErrBacklog says that the peer has too many notifications that it has not read.
	ErrBacklog = onesided.ErrBacklog
	// ErrNotLinked says that there is no link to the peer, or that it has ended.
	ErrNotLinked = onesided.ErrNotLinked
	// ErrUnconfirmed comes with the cause of a failed push whose target has not said that it
	// has stopped. What was sent may still land there, until the target's owner revokes it.
	ErrUnconfirmed = onesided.ErrUnconfirmed
	// ErrClosed follows [Agent.Close].
	ErrClosed = onesided.ErrClosed
)
