package communicator

import (
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Abort fails the communicator on every rank, and closes it.
func (c *Communicator) Abort() {
	c.abort(&failure.Notice{Cause: failure.Aborted, Rank: c.rank})
	_ = c.Close() // the caller has no more use for its errors
}

// Close leaves the communicator and frees all that it holds. Only the first call can return an error.
func (c *Communicator) Close() (err error) {
	c.closeOnce.Do(func() {
		before := c.engine.Failure()
		c.finishReplays()
		c.writeTrace()
		c.beginClose()
		c.growing.closeIDs()
		c.repairing.discard()
		heldStreams := c.stop()
		if notice := c.failureAtClose(before, heldStreams); notice != nil {
			err = c.errorContext("Close").explain(notice)
		}
	})
	return err
}

// stop stops the subsystems, or those of them that a failed creation had started.
// It reports whether a failure was still holding a CUDA stream.
//
// The monitor tells the peers after the engine has sent its last data, and before
// the port shuts, so that they never take a departure for a death.
func (c *Communicator) stop() (heldStreams bool) {
	c.stopEngine()
	c.unregisterStatus()
	leftTombstone := c.stopMonitor()
	c.endLifetime()
	c.stopLinks()
	if c.listener != nil {
		c.listener.Unhandle(c.route(wire.Report))
		c.listener.Unhandle(c.route(wire.ChildRendezvous))
		c.childRendezvous.Close()
	}
	c.releasePort(leftTombstone)
	c.ownSlots.Deregister() // before either of the next two unmaps the segment
	heldStreams = c.stopDevice()
	c.stopSharedMemory()
	return heldStreams
}

// failureAtClose returns what Close must report, or nil. before is the failure that the communicator had when Close began.
func (c *Communicator) failureAtClose(before *failure.Notice, heldStreams bool) *failure.Notice {
	notice := c.engine.Failure()
	if notice == nil {
		// A mismatch may have come to light in the monitor's last exchange, after the engine had stopped.
		notice = c.monitor.Failure()
		if notice == nil || notice.Cause != failure.Mismatched {
			return c.engine.Cancelled()
		}
		c.engine.Fail(notice)
	}
	failedOwnOperations := notice.Cause == failure.Closed && notice.Rank == c.rank && notice.Detail != ""
	cutShort := before == nil && (notice.Cause == failure.Silent || failedOwnOperations)
	unreportedMismatch := notice.Cause == failure.Mismatched && !c.reported.Load()
	if cutShort || heldStreams || unreportedMismatch {
		return notice
	}
	return c.engine.Cancelled()
}
