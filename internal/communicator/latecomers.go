package communicator

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/monitor"
	"github.com/tutti-ccl/tutti/internal/recorder"
)

// Latecomers returns the ranks that others are waiting for, which may include this one. The others wait in a repair
// if the communicator has failed. Otherwise they wait in this rank's current collective, or in its next.
//
// It asks all ranks, and may take half a second. A rank that waits for a message is not idle, and learns of no latecomer.
func (c *Communicator) Latecomers() []int {
	var absent []int
	pending := c.pending(nil)
	switch {
	case c.open.Err() != nil:
	case c.engine.Failure() != nil:
		absent = c.monitor.Absent(member.Repair)
		if len(absent) == c.monitor.Remaining() { // no rank has called for a repair
			return nil
		}
	case len(pending) == 0:
		absent = c.monitor.Stragglers(c.history.Latest()+1, monitor.StragglerQueryLimit)
	case !slices.ContainsFunc(pending, func(e recorder.Entry) bool { return e.Kind.PointToPoint() }):
		absent = c.monitor.Stragglers(c.history.Latest(), monitor.StragglerQueryLimit)
	}
	if len(absent) == c.size {
		return nil
	}
	return absent
}

// Remaining returns how many ranks have neither closed nor died.
func (c *Communicator) Remaining() int { return c.monitor.Remaining() }

// Progress returns a number that changes whenever this rank begins a collective.
func (c *Communicator) Progress() uint64 { return c.history.Latest() }
