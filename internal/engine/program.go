package engine

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// Program stands in for an operation on device memory. It has the engine run parts, which are operations on host
// memory, and waits for the device in between. All parts carry the stamp of the operation itself, so it keeps
// its place in the order, is checked for mismatches, and fails like any other.
//
// Only the driver calls it. No method waits.
type Program interface {
	// Next is called when no part is running, until it is done.
	Next() Turn
	// Ready reports whether that many bytes of each of the running part's source blocks are in place.
	Ready(bytes int) bool
	// Produced says that that many bytes of each of its destination blocks are final.
	Produced(bytes int)
}

// Turn is what a program wants. The zero Turn is to be asked again.
type Turn struct {
	Part *Op
	Size int // in bytes, if the part is a message
	Done bool

	Failure *failure.Notice
	// Symptom says that the failure only follows from another, whose notice is on its way.
	Symptom bool
}

// pollInterval is how long to sleep after waiting that long, since a device wakes nobody.
func pollInterval(waited time.Duration) time.Duration {
	return min(max(waited/32, 20*time.Microsecond), time.Millisecond)
}

// ask returns a program's turn, and acts on a failure.
func (e *Engine) ask(op *pendingOp) Turn {
	turn := op.Program.Next()
	if op.inPart = turn.Part != nil; turn.Symptom {
		e.suspect(turn.Failure, verdictWait)
	} else if turn.Failure != nil {
		e.suspect(turn.Failure, 0)
	}
	return turn
}

// nextPart moves the running collective's program on, and reports whether it could.
func (e *Engine) nextPart() bool {
	op := e.running.op
	switch turn := e.ask(op); {
	case turn.Done:
		e.running.op = nil
		e.finish(op)
	case turn.Part != nil:
		if op.seq == 0 { // a rank has arrived only once its stream has
			e.enter(&op.Call, op.Shape.Fingerprint(), op.Factor)
		}
		op.Out, op.In = turn.Part.Out, turn.Part.In
		e.load(op, e.plans.get(&turn.Part.Shape, e.World).Plan)
	default:
		return false
	}
	return true
}

// channel is what messages keep their order in.
type channel struct {
	kind      operation.Kind
	peer, tag int
}

// someSource is the peer of the channel that is held whenever any receive with its tag is.
const someSource = AnySource - 1

// isBehind reports whether a message must wait for an earlier one that has not started. A receive from
// any source keeps its order with all the receives that have its tag.
func (e *Engine) isBehind(op *pendingOp) bool {
	if op.Peer == AnySource {
		return e.holding[channel{operation.Recv, someSource, op.Tag}]
	}
	return e.holding[channel{op.Kind, op.Peer, op.Tag}] || op.Kind == operation.Recv && e.holding[channel{operation.Recv, AnySource, op.Tag}]
}

// holdChannel keeps later messages behind one that has not started.
func (e *Engine) holdChannel(op *pendingOp) {
	e.holding[channel{op.Kind, op.Peer, op.Tag}] = true
	if op.Kind == operation.Recv {
		e.holding[channel{operation.Recv, someSource, op.Tag}] = true
	}
}

// advanceHeld moves the held messages on, and reports whether any did. None starts before an earlier one of its channel.
// A message is not held while one of its parts is running, so a pass costs nothing for those that wait for a peer.
func (e *Engine) advanceHeld() (moved bool) {
	if clear(e.holding); e.holding == nil {
		e.holding = make(map[channel]bool)
	}
	held := e.held
	e.held = e.spareHeld
	for _, op := range held {
		if e.advanceMessage(op) {
			moved = true
		} else {
			e.held = append(e.held, op)
		}
	}
	clear(held)
	e.spareHeld = held[:0]
	return moved
}

// advanceMessage starts a held message's next part or ends it, and reports whether it could.
// An operation that finishes may end its request, and is then its caller's again.
func (e *Engine) advanceMessage(op *pendingOp) bool {
	switch {
	case e.halted():
		return false
	case op.seq == 0 && e.isBehind(op):
		e.holdChannel(op)
		return false
	case op.Program == nil:
		e.startMessage(op, &op.Op, int(op.Count)*op.Type.Size())
		return true
	}
	turn := e.ask(op)
	switch {
	case turn.Done:
		e.finish(op)
	case turn.Part != nil:
		e.startMessage(op, turn.Part, turn.Size)
	case op.seq == 0:
		e.holdChannel(op)
	}
	return turn.Done || turn.Part != nil
}

func (t *transfer) program() Program {
	if t.owner == nil {
		return nil
	}
	return t.owner.Program
}

func (t *transfer) ready(bytes int) bool { return t.program() == nil || t.program().Ready(bytes) }
