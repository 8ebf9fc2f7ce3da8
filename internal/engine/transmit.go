package engine

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// dataAhead bounds the frames that a long message queues, so that a short one never waits behind many.
const dataAhead = 8

func (e *Engine) startSend(p *peer, t *transfer) {
	e.open(p, t)
	p.unsent.push(t)
}

// transmitAll transmits to every busy peer, and forgets those that need nothing more.
func (e *Engine) transmitAll() (moved bool) {
	e.connect()
	still := e.busy[:0]
	for _, p := range e.busy {
		moved = e.transmit(p) || moved
		if p.listed = p.pending > 0; p.listed {
			still = append(still, p)
		}
	}
	e.busy = still
	return moved
}

// transmit sends what the link has room for, and ends the sends that it has released.
func (e *Engine) transmit(p *peer) bool {
	if p.conn == nil || e.halted() {
		return false
	}
	frames, released, received := p.frames, p.released, false
	if !p.departed && !p.settling {
		received = e.announce(p)
		p.answer()
		p.stream()
	}
	if e.halted() {
		return false
	}
	p.released, p.batched = p.conn.Flush(), 0
	for t := p.unreleased.head; t != nil && t.number <= p.released; t = p.unreleased.head {
		e.complete(p, p.unreleased.pop())
	}
	return received || p.frames != frames || p.released != released
}

func (p *peer) send(header *wire.Header, payload []byte) bool {
	if !p.conn.Send(header, payload) {
		return false
	}
	p.frames++
	return true
}

// announce sends new messages, or offers of them, in order. It reports whether it read anything, since that may have ended a receive.
func (e *Engine) announce(p *peer) (received bool) {
	mayHaveCredit := true
	for t := p.unsent.head; t != nil && !e.halted(); t = p.unsent.head {
		cost := p.cost(&t.header, len(t.data))
		fits := len(t.data) <= p.mostEager[streamOf(&t.header)] && cost <= p.window
		if fits && cost > p.credit && mayHaveCredit {
			mayHaveCredit = e.receive(p) // a rank that only sends has had no other reason to read its credit
			received = received || mayHaveCredit
		}
		if fits && cost <= p.credit {
			if t.header.Frame = wire.Eager; !t.ready(len(t.data)) || !p.send(&t.header, t.data) {
				break
			}
			p.credit, t.number = p.credit-cost, p.frames
			p.unreleased.push(p.unsent.pop())
			continue
		}
		if !p.offer(t) {
			break
		}
		p.offers++
		t.number = p.frames
		p.offered.put(p.offers, p.unsent.pop())
	}
	return received
}

func (p *peer) offer(t *transfer) bool {
	t.header.Frame = wire.RTS
	if t.ridesInOffer() {
		return t.ready(len(t.data)) && p.send(&t.header, t.data)
	}
	return p.send(&t.header, nil)
}

func (p *peer) accept(offer uint64) bool {
	p.control = wire.Header{Frame: wire.CTS}
	p.control.Seq = offer
	return p.send(&p.control, nil)
}

const (
	// acceptBatch is how many acceptances share a system call, which then costs less than their receives do.
	acceptBatch = 32
	// batchDelay bounds how long a sender waits for an acceptance in a batch that does not fill.
	batchDelay = time.Millisecond
)

// acceptInBatch leaves an acceptance with a socket for a later flush, and reports whether it did. A caller that takes a backlog one
// message at a time would otherwise make a system call for each. A sender that has not gone on to many later offers may be waiting
// for this one alone, and is answered at once. If no further call comes, the sweeper or Close flushes the batch.
func (e *Engine) acceptInBatch(p *peer, offer uint64) bool {
	senderWentOn := p.offersSeen-offer >= 2*acceptBatch
	if p.local || !senderWentOn || p.batched == acceptBatch || p.departed || p.settling || e.halted() {
		return false
	}
	if !p.accept(offer) {
		return false
	}
	if !e.sweepsSoon { // setting it again would put off the sweep, which other peers may need
		e.sweepsSoon = true
		e.sweeper.Reset(batchDelay)
	}
	p.batched++
	return true
}

// answer accepts offers and returns credit.
func (p *peer) answer() {
	for p.unanswered != nil && p.accept(p.unanswered.number) {
		p.unanswered = p.unanswered.next
	}
	// Such a receive ends only once its acceptance has left, because its caller may then make no further call.
	for p.filled.head != nil && p.accept(p.filled.head.number) {
		t := p.filled.pop()
		t.number = p.frames
		p.unreleased.push(t)
	}
	if p.owed >= p.window/4 {
		p.control = wire.Header{Frame: wire.Credit}
		if p.control.Count = int64(p.owed); p.send(&p.control, nil) {
			p.owed = 0
		}
	}
}

// stream sends the data of accepted messages, in the order of acceptance.
func (p *peer) stream() {
	for t := p.accepted.head; t != nil && p.frames-p.released < dataAhead; t = p.accepted.head {
		part := t.data[t.moved:]
		part = part[:min(len(part), p.conn.MaxPayload())]
		if t.header.Frame = wire.Data; !t.ready(t.moved+len(part)) || !p.send(&t.header, part) {
			return
		}
		if t.moved += len(part); t.moved == len(t.data) {
			t.number = p.frames
			p.unreleased.push(p.accepted.pop())
		}
	}
}
