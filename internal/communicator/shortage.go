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

// startUnlessShort is start, which it gives up if this process runs out of descriptors. It then tells the other ranks
// by every way that needs none, and returns an error that names the limit.
func (b birth) startUnlessShort(ctx context.Context, c *Communicator) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer socket.AfterShortage(cancel)()
	began := time.Now()
	err := b.start(ctx, c)
	if err == nil {
		return nil
	}
	cause := errors.Join(err, context.Cause(ctx))
	if !socket.OutOfDescriptors(cause) {
		return b.blameShortage(err, began)
	}
	short := socket.Shortage(cause)
	if c.monitor != nil {
		c.monitor.Broadcast(&failure.Notice{Cause: failure.OutOfDescriptors, Rank: b.Rank, Detail: short.Error()})
	}
	if b.parent != nil {
		b.parent.monitor.ReportShortage(b.reliance.Child, short)
		if refusal, ok := errors.AsType[*bootstrap.AbortError](err); ok && refusal.InDoubt {
			b.parent.inDoubt.Store(true)
		}
	}
	return fmt.Errorf("it is out of file descriptors: %w", short)
}

// blameShortage looks behind a failure for a lack of descriptors, since a rank that gives up for that seems to the rest to have died.
func (b birth) blameShortage(err error, since time.Time) error {
	refusal, refused := errors.AsType[*bootstrap.AbortError](err)
	if b.parent != nil {
		if notice := b.parent.monitor.ShortageOf(b.reliance.Child); notice != nil {
			return &bootstrap.AbortError{Notice: notice, OfParent: true, InDoubt: refused && refusal.InDoubt}
		}
	}
	if refused && refusal.Cause == failure.Died && socket.ShortSince(since) {
		notice := *refusal.Notice
		notice.Detail = fmt.Sprintf("or it ran out of file descriptors, as this rank did: %v", socket.Shortage(nil))
		refusal.Notice = &notice
	}
	return err
}
