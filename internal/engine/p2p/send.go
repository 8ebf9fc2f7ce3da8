package p2p

import (
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// Send starts a send to a rank. Its first frame leaves in a later Transmit.
func (e *Endpoint) Send(rank int, send *Message) {
	p := e.peer(rank)
	e.start(p, send)
	p.unsent.push(send)
}

// Transmit sends what the links have room for, and completes the messages that they have released.
// It reports whether anything moved.
func (e *Endpoint) Transmit() (moved bool) {
	e.connect()
	stillActive := e.active[:0]
	for _, p := range e.active {
		moved = e.transmit(p) || moved
		p.active = p.pending > 0
		if p.active {
			stillActive = append(stillActive, p)
		}
	}
	e.active = stillActive
	return moved
}

func (e *Endpoint) transmit(p *peer) bool {
	if p.conn == nil || e.halted {
		return false
	}
	frames, released, received := p.frames, p.released, false
	if !p.departed && !p.draining {
		received = e.sendNew(p)
		p.answer()
		p.sendData()
	}
	if e.halted {
		return false
	}
	p.released = p.conn.Flush()
	p.batchedCTS = 0
	p.passChunks()
	for p.unreleased.head != nil && p.unreleased.head.number <= p.released {
		p.complete(p.unreleased.pop())
	}
	return received || p.frames != frames || p.released != released
}

// sendNew sends the first frame of each new message, in order: the whole of an eager one, and otherwise an RTS.
// It reports whether it read anything, since that may have completed a receive.
func (e *Endpoint) sendNew(p *peer) (received bool) {
	creditMayWait := true
	for m := p.unsent.head; m != nil && !e.halted; m = p.unsent.head {
		cost := p.cost(&m.Header, len(m.Data))
		fits := len(m.Data) <= p.maxEager[streamOf(&m.Header)] && cost <= p.window && m.Pipeline == nil && !p.prefersRendezvous(m)
		if fits && cost > p.credit && creditMayWait {
			creditMayWait = e.receive(p) // a rank that only sends has had no other reason to read its credit
			received = received || creditMayWait
		}
		var sent bool
		if fits && cost <= p.credit {
			sent = p.sendEager(m, cost)
		} else {
			sent = p.sendRTS(m)
		}
		if !sent {
			break
		}
	}
	return received
}

// prefersRendezvous reports whether a collective's transfer needs no copy, which it would get if it came before its receive.
// A tagged message stays eager all the same, since a program may count on its Send ending before the Recv has begun.
func (p *peer) prefersRendezvous(m *Message) bool {
	const minInPlace = 16 << 10 // no link sends less in place, so small transfers need not ask
	if m.Mirror != nil {
		return true
	}
	return len(m.Data) >= minInPlace && p.zeroCopy != nil && streamOf(&m.Header) == ordered && p.zeroCopy.SendsInPlace(m.Data)
}

// sendEager sends the first unsent message whole, or reports false if it must wait.
func (p *peer) sendEager(m *Message, cost int) bool {
	m.Header.Frame = wire.Eager
	if !p.send(&m.Header, m.Data) {
		return false
	}
	p.credit -= cost
	p.awaitRelease(p.unsent.pop())
	return true
}

// sendRTS sends the RTS of the first unsent message, or reports false if it must wait.
func (p *peer) sendRTS(m *Message) bool {
	m.Header.Frame = wire.RTS
	var payload []byte
	if m.travelsInRTS() {
		payload = m.Data
	}
	if !p.send(&m.Header, payload) {
		return false
	}
	m.number = p.frames
	p.sentRTS++
	p.awaitingCTS.put(p.sentRTS, p.unsent.pop())
	return true
}

// awaitRelease has a message complete when the link releases the frame that was sent last.
func (p *peer) awaitRelease(m *Message) {
	m.number = p.frames
	p.unreleased.push(m)
}

// dataFrames returns the size of the frames of long messages, and how many of them may be queued.
// The bound keeps a short message from waiting behind much.
func (p *peer) dataFrames() (size int, ahead uint64) {
	size = p.conn.MaxPayload()
	if p.zeroCopy != nil {
		if larger := p.zeroCopy.MaxData(); larger > size {
			return larger, 4
		}
	}
	return size, 8
}

// sendData sends the data of the messages that have had their CTS, in that order.
func (p *peer) sendData() {
	if p.cleared.head == nil {
		return
	}
	size, ahead := p.dataFrames()
	for m := p.cleared.head; m != nil && p.frames-p.released < ahead; m = p.cleared.head {
		part, ready := m.nextPart(size)
		m.Header.Frame = wire.Data
		if !ready || !p.sendPart(m, part) {
			return
		}
		m.moved += len(part)
		if m.Pipeline != nil && m.moved%PipelineChunk == 0 {
			p.sentChunks = append(p.sentChunks, sentChunk{m.Pipeline, m.moved, p.frames})
		}
		if m.moved == m.size() {
			p.awaitRelease(p.cleared.pop())
		}
	}
}

// nextPart returns the payload of a send's next frame, and whether that is ready.
func (m *Message) nextPart(most int) (part []byte, ready bool) {
	if m.chunked {
		most = min(most, PipelineChunk-m.moved%PipelineChunk)
	}
	rest, ready := m.rest()
	return rest[:min(len(rest), most)], ready
}

// sentChunk is a chunk of a pipeline that the link has yet to release.
type sentChunk struct {
	pipeline Pipeline
	end      int    // in the message
	frame    uint64 // its last
}

// passChunks gives pipelines back the chunks that the link has released.
func (p *peer) passChunks() {
	for len(p.sentChunks) > 0 && p.sentChunks[0].frame <= p.released {
		p.sentChunks[0].pipeline.Passed(p.sentChunks[0].end)
		p.sentChunks = slices.Delete(p.sentChunks, 0, 1)
	}
}

// answer sends what this end owes as a receiver: CTS frames and credit.
func (p *peer) answer() {
	for p.firstNeedingCTS != nil && p.sendCTS(p.firstNeedingCTS.number, p.firstNeedingCTS.Pipeline != nil) {
		p.firstNeedingCTS = p.firstNeedingCTS.next
	}
	// A filled receive completes only once its CTS has left, because its caller may then make no further call.
	for p.filled.head != nil && p.sendCTS(p.filled.head.number, false) {
		p.awaitRelease(p.filled.pop())
	}
	p.returnCredit()
}

// sendCTS sends a CTS. Its Count is 1 if the data must come in chunks, for a pipeline.
func (p *peer) sendCTS(rts uint64, chunked bool) bool {
	p.control = wire.Header{Frame: wire.CTS}
	p.control.Seq = rts
	if chunked {
		p.control.Count = 1
	}
	return p.send(&p.control, nil)
}

const (
	// ctsBatch is how many CTS frames share a system call, which then costs less than their receives do.
	ctsBatch = 32
	// ctsDelay bounds how long a sender waits for a CTS in a batch that does not fill.
	ctsDelay = time.Millisecond
)

// batchCTS leaves a CTS with a socket for a later flush, and reports whether it did. A caller that takes a backlog
// one message at a time would otherwise make a system call for each. A sender that has not gone on to many later
// messages may be waiting for this one alone, and is answered at once. If no further call comes, Sweep flushes the batch.
func (e *Endpoint) batchCTS(p *peer, rts uint64) bool {
	senderWentOn := p.receivedRTS-rts >= 2*ctsBatch
	if p.local || !senderWentOn || p.batchedCTS == ctsBatch || p.departed || p.draining || e.halted {
		return false
	}
	if !p.sendCTS(rts, false) {
		return false
	}
	p.batchedCTS++
	e.config.SweepWithin(ctsDelay)
	return true
}
