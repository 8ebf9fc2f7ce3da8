package engine

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
)

// Program stands in for an operation on device memory. It has the engine run parts, which are operations on host
// memory, and waits for the device in between. All parts carry the call signature of the operation itself, so that
// keeps its place in the order, is checked for mismatches, and fails like any other.
//
// Only the progress thread calls it. No method waits.
type Program interface {
	// Next is called whenever no part is running, until the program is done.
	Next() Turn
	// Ready reports whether that many bytes of each of the running part's source blocks are in place.
	Ready(bytes int) bool
	// Produced says that that many bytes of each of the running part's destination blocks are final.
	Produced(bytes int)
}

// Turn is what a program wants next. The zero Turn is to be asked again.
type Turn struct {
	Part *Op
	Size int // in bytes, if the part is a message
	Done bool

	Failure *failure.Notice
	// Symptom says that the failure only follows from another, whose notice is on its way.
	Symptom bool
}

// devicePollInterval is how long to sleep after waiting that long, since a device wakes nobody.
// The sleep adds about 3% to the wait at most, once that is long enough to matter.
func devicePollInterval(waited time.Duration) time.Duration {
	return min(max(waited/32, 20*time.Microsecond), time.Millisecond)
}

// nextTurn asks an operation's program what it wants, and reports a failure to h.
func (op *pendingOp) nextTurn(h *health) Turn {
	turn := op.Program.Next()
	op.inPart = turn.Part != nil
	if turn.Symptom {
		h.suspect(turn.Failure, causeWait)
	} else if turn.Failure != nil {
		h.suspect(turn.Failure, 0)
	}
	return turn
}
