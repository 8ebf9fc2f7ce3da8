// Package failure says why a communicator failed: as a [Notice], which travels between ranks, and as the errors that callers get.
//
// It has no state and no goroutine. It may import only operation, socket, wire and what lies below them.
package failure

import (
	"context"
	"errors"
	"fmt"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Cause is a kind of failure. Its value is part of the wire format.
type Cause uint8

// The causes, each said of Notice.Rank.
const (
	Died             Cause = iota + 1 // its process or its port is gone
	Silent                            // its heartbeats stopped
	Unreachable                       // no link to it could be made or kept
	Closed                            // it closed while an operation still needed it
	Aborted                           // it called Abort
	Cancelled                         // its context was cancelled
	TimedOut                          // its deadline passed
	Mismatched                        // its call differs from another rank's
	Repairing                         // it called Repair
	GPUFailed                         // its GPU or the driver failed
	OutOfDescriptors                  // its process could open no more files
)

// ErrGPU is what the error of a GPUFailed wraps.
var ErrGPU = errors.New("its GPU failed")

// CauseOf returns the cause that stands for a context's error.
func CauseOf(err error) Cause {
	if errors.Is(err, context.DeadlineExceeded) {
		return TimedOut
	}
	return Cancelled
}

// Notice is one failure. It does not change once it is shared.
type Notice struct {
	Cause          Cause
	Rank           int
	Other          int // for Mismatched: the rank that it differs from
	Detail         string
	Absent         []int // for Cancelled and TimedOut: the ranks that had not arrived
	FromCollective bool  // those are the ranks missing from a collective, and so hold up others too
}

// Fields implements wire.Message.
func (n *Notice) Fields(c *wire.Codec) {
	wire.Number(c, &n.Cause)
	wire.Number(c, &n.Rank)
	wire.Number(c, &n.Other)
	c.String(&n.Detail)
	c.Bool(&n.FromCollective)
	wire.List(c, &n.Absent, wire.Number)
}

// Mismatch reports that rank and peer made the calls in d.
func Mismatch(rank, peer int, d operation.Difference) *Notice {
	detail := fmt.Sprintf("rank %d called %v, rank %d called %v", rank, d.Ours, peer, d.Theirs)
	switch {
	case d.Ours.Call != d.Theirs.Call || d.Ours.Seq != d.Theirs.Seq: // the two calls show the difference
	case d.Earlier:
		detail += ", but an earlier call or a per-rank count differs"
	default:
		detail += ", with different per-rank counts"
	}
	return &Notice{Cause: Mismatched, Rank: peer, Other: rank, Detail: detail}
}

// GaveUp returns why a rank whose context has ended gives up making a communicator.
func GaveUp(ctx context.Context, rank int) *Notice {
	if cause := context.Cause(ctx); socket.OutOfDescriptors(cause) {
		return &Notice{Cause: OutOfDescriptors, Rank: rank, Detail: cause.Error()}
	}
	return &Notice{Cause: CauseOf(ctx.Err()), Rank: rank}
}
