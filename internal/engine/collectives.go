package engine

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// collectives runs the collectives one at a time, in the order submitted. It gives each its place in the call
// history, finds its plan, and hands that to the interpreter.
type collectives struct {
	requests *requests
	health   *health
	history  *operation.History

	first, last *pendingOp // the queue of those that wait their turn
	running     *pendingOp // the interpreter has its plan, unless its program is between parts
	early       Stream     // that of the running collective, while it has been signed and its stream has not arrived
	interpreter interpreter
}

func (c *collectives) add(op *pendingOp) {
	if c.first == nil {
		c.first = op
	} else {
		c.last.next = op
	}
	c.last = op
}

// advance runs steps until one blocks or a tick ends, and reports whether anything moved.
func (c *collectives) advance() (moved bool) {
	if c.health.halted() || c.running == nil && c.first == nil {
		return false
	}
	if c.running == nil {
		c.beginNext()
		moved = true
	}
	if c.early != nil && c.early.Arrived() {
		c.arrive()
	}
	if !c.interpreter.loaded() {
		return c.nextPart() || moved
	}
	ran, ended := c.interpreter.advance()
	switch op := c.running; {
	case !ended:
	case op.inPart:
		op.inPart = false
	default:
		c.finish()
	}
	return ran || moved
}

func (c *collectives) beginNext() {
	op := c.first
	c.first, op.next = op.next, nil
	c.running = op
	op.began = c.requests.recorder.Begin(op.Bytes)
	if op.Program == nil {
		cached := c.interpreter.plans.get(&op.Shape)
		c.sign(&cached.shape.Call, cached.fingerprint, op.Factor)
		c.arrive()
		c.interpreter.begin(&op.Checked, cached)
	}
}

// sign gives the interpreter the next collective's call signature.
func (c *collectives) sign(call *operation.Call, fingerprint uint64, factor float64) {
	signature := &c.interpreter.signature
	signature.Advance(call, fingerprint)
	signature.Factor = factor
}

// arrive numbers the running collective, which has been signed, and enters it in the call history.
// From then on no deadline of a peer's lists this rank as absent.
func (c *collectives) arrive() {
	c.history.Append(&c.interpreter.signature.Record)
	c.running.seq, c.early = c.interpreter.signature.Seq, nil
}

// nextPart moves the running collective's program on, and reports whether it could.
func (c *collectives) nextPart() bool {
	op := c.running
	turn := op.nextTurn(c.health)
	c.interpreter.awaited = turn.Awaited
	begins := turn.Arrived || turn.Part != nil
	if begins && op.seq == 0 {
		if c.early == nil {
			c.sign(&op.Call, op.Fingerprint(), op.Factor)
		}
		c.early = turn.Early
		if c.early == nil { // a rank has arrived only once its stream has
			c.arrive()
		}
	}
	switch {
	case turn.Done:
		c.finish()
	case turn.Part != nil:
		if turn.Plan == nil {
			turn.Plan = c.interpreter.plans.get(&turn.Part.Shape).Plan
		}
		if turn.Plan.Offer != nil {
			c.interpreter.offers.Decline(c.interpreter.signature.Seq)
		}
		op.Out, op.In = turn.Part.Out, turn.Part.In
		c.interpreter.tasks = turn.Tasks
		c.interpreter.takeBuffers(op.Out, op.In, op.Bytes)
		c.interpreter.load(turn.Plan)
	}
	return begins || turn.Done
}

func (c *collectives) finish() {
	op := c.running
	c.running = nil
	c.requests.finish(op)
}

// blockedOn returns the index within the host of the one rank that the running collective waits for, or transport.Anyone.
func (c *collectives) blockedOn() int {
	if !c.interpreter.loaded() {
		return transport.Anyone
	}
	return c.interpreter.blockedOn
}

// dropAll forgets every collective, without ending its request.
func (c *collectives) dropAll() {
	c.first, c.last, c.running, c.early = nil, nil, nil, nil
	c.interpreter.awaited = nil
	c.interpreter.withdraw()
	c.interpreter.unload()
}

// free lets go of all memory, since a closed communicator may stay reachable.
func (c *collectives) free() {
	c.interpreter.withdraw()
	c.interpreter.registration.Deregister()
	c.interpreter = interpreter{}
}
