package communicator

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/socket"
)

// startWatchingDescriptors is start, which it gives up if this process runs out of file descriptors.
// It then tells the other ranks over the connections that it has, and returns an error that names the limit.
func (cr *creation) startWatchingDescriptors(ctx context.Context, c *Communicator) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stopWatching := socket.AfterShortage(cancel)
	defer stopWatching()
	began := time.Now()
	err := cr.start(ctx, c)
	if err == nil {
		return nil
	}
	cause := errors.Join(err, context.Cause(ctx))
	if !socket.OutOfDescriptors(cause) {
		return cr.blameShortage(err, began)
	}
	shortage := socket.Shortage(cause)
	if c.monitor != nil {
		c.monitor.Broadcast(&failure.Notice{Cause: failure.OutOfDescriptors, Rank: c.rank, Detail: shortage.Error()})
	}
	if cr.parent != nil {
		cr.parent.monitor.ReportShortage(cr.conditions.Child, shortage)
		if abort, ok := errors.AsType[*bootstrap.AbortError](err); ok && abort.InDoubt {
			cr.parent.inDoubt.Store(true)
		}
	}
	return fmt.Errorf("it is out of file descriptors: %w", shortage)
}

// blameShortage looks behind a failure for another rank's lack of file descriptors.
// A rank that gives up for that reason seems to the others to have died.
func (cr *creation) blameShortage(err error, since time.Time) error {
	abort, aborted := errors.AsType[*bootstrap.AbortError](err)
	if cr.parent != nil {
		if notice := cr.parent.monitor.ShortageOf(cr.conditions.Child); notice != nil {
			return &bootstrap.AbortError{Notice: notice, OfParent: true, InDoubt: aborted && abort.InDoubt}
		}
	}
	if aborted && abort.Cause == failure.Died && socket.ShortSince(since) {
		notice := *abort.Notice
		notice.Detail = fmt.Sprintf("or it ran out of file descriptors, as this rank did: %v", socket.Shortage(nil))
		abort.Notice = &notice
	}
	return err
}
