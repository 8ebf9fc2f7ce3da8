package engine

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine/p2p"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/progress"
	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// messages numbers the Sends and Recvs, and hands them to the endpoint in the order submitted. Package p2p matches them.
//
// A message on host memory starts at once. One that has a program is held whenever it waits for its device,
// and until it has started, the later messages of its channel are held behind it.
type messages struct {
	requests *requests
	health   *health
	endpoint *p2p.Endpoint
	thread   *progress.Thread

	started   uint64 // how many have been given a number
	held      []*pendingOp
	spareHeld []*pendingOp     // room for the next list of held messages
	blocked   map[channel]bool // during advanceHeld: the channels in which a message has been unable to start
}

// channel is what messages keep their order in.
type channel struct {
	kind      operation.Kind
	peer, tag int
}

// someSource is the peer of the channel that is blocked whenever any receive with its tag is.
const someSource = operation.AnySource - 1

func messageSize(op *operation.Checked) int { return int(op.Count) * op.Type.Size() }

func (m *messages) add(op *pendingOp) {
	if op.Program != nil || m.anyHeld() {
		m.held = append(m.held, op)
	} else {
		m.start(op, &op.Checked, messageSize(&op.Checked))
	}
}

// start gives the endpoint an operation's next part, which is the operation itself unless it has a program.
func (m *messages) start(op *pendingOp, part *operation.Checked, size int) {
	if op.seq == 0 {
		m.number(op)
	}
	op.messages = m
	message := &op.message
	part.FillRecord(&message.Header.Record, op.seq)
	message.Owner = op
	message.NonTemporal = op.Bytes >= plan.NonTemporalFrom
	if part.Kind == operation.Send {
		message.Data = unsafe.Slice((*byte)(part.In), size)
		m.endpoint.Send(op.Peer, message)
	} else {
		message.Data = unsafe.Slice((*byte)(part.Out), size)
		m.endpoint.Recv(op.Peer, message)
	}
}

// number gives a message its number and its beginning.
func (m *messages) number(op *pendingOp) {
	m.started++
	op.seq = m.started
	timedWhileHeld := op.began != 0
	op.began = m.requests.recorder.Begin(op.Bytes)
	if timedWhileHeld { // no later sleep will come back to it
		op.began = recorder.Now()
	}
}

// Matched implements p2p.Owner. It makes a wildcard a receive from its sender.
func (op *pendingOp) Matched(peer int, _ *wire.Signature) {
	op.matched = true
	op.Peer = peer
	if op.Source != nil {
		*op.Source = peer
		op.Source = nil
	}
}

// Completed implements p2p.Owner.
func (op *pendingOp) Completed() {
	m := op.messages
	if op.inPart {
		op.inPart = false
		m.held = append(m.held, op)
	} else {
		m.requests.finish(op)
	}
}

func (m *messages) anyHeld() bool { return len(m.held) > 0 }

func (m *messages) dropHeld() { m.held = nil }

// advanceHeld moves the held messages on, and reports whether any did. None starts before an earlier one of its channel.
// A message is not held while one of its parts is running, so a pass costs nothing for those that wait for a peer.
func (m *messages) advanceHeld() (moved bool) {
	if m.blocked == nil {
		m.blocked = make(map[channel]bool)
	}
	clear(m.blocked)
	held := m.held
	m.held = m.spareHeld
	var waiting channel // of the last message that could not start, which spares a long run behind it the map
	for _, op := range held {
		own := channel{op.Kind, op.Peer, op.Tag}
		if (op.seq != 0 || own != waiting) && m.advance(op) {
			moved = true
			continue
		}
		if op.seq == 0 {
			waiting = own
		}
		m.held = append(m.held, op)
	}
	clear(held)
	m.spareHeld = held[:0]
	return moved
}

// advance starts a held message's next part or finishes the message, and reports whether it could.
func (m *messages) advance(op *pendingOp) bool {
	switch {
	case m.health.halted():
		return false
	case op.seq == 0 && m.isBlocked(op):
		m.block(op)
		return false
	case op.Program == nil:
		m.start(op, &op.Checked, messageSize(&op.Checked))
		return true
	}
	turn := op.nextTurn(m.health)
	switch {
	case turn.Done:
		m.requests.finish(op)
	case turn.Part != nil:
		op.message.Pipeline = turn.Pipeline
		m.start(op, &turn.Part.Checked, turn.Size)
	case op.seq == 0:
		m.block(op)
	}
	return turn.Done || turn.Part != nil
}

// isBlocked reports whether a message must wait for an earlier one that has not started.
// A receive from any source keeps its order with all the receives that have its tag.
func (m *messages) isBlocked(op *pendingOp) bool {
	if op.Peer == operation.AnySource {
		return m.blocked[channel{operation.Recv, someSource, op.Tag}]
	}
	return m.blocked[channel{op.Kind, op.Peer, op.Tag}] ||
		op.Kind == operation.Recv && m.blocked[channel{operation.Recv, operation.AnySource, op.Tag}]
}

// block keeps later messages behind one that has not started.
func (m *messages) block(op *pendingOp) {
	m.blocked[channel{op.Kind, op.Peer, op.Tag}] = true
	if op.Kind == operation.Recv {
		m.blocked[channel{operation.Recv, someSource, op.Tag}] = true
	}
}
