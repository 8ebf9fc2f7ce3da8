package engine

import (
	"slices"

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
	p.released = p.conn.Flush()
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
	for t := p.unsent.head; t != nil && !e.halted(); t = p.unsent.head {
		cost := p.cost(&t.header, len(t.data))
		fits := len(t.data) <= p.mostEager[streamOf(&t.header)] && cost <= p.window
		if fits && cost > p.credit {
			received = e.receive(p) || received // a rank that only sends has had no other reason to read its credit
		}
		if fits && cost <= p.credit {
			if t.header.Frame = wire.Eager; !t.ready(len(t.data)) || !p.send(&t.header, t.data) {
				break
			}
			p.credit, t.number = p.credit-cost, p.frames
			p.unreleased.push(p.unsent.pop())
			continue
		}
		if t.header.Frame = wire.Offer; !p.send(&t.header, nil) {
			break
		}
		p.offers++
		t.number = p.offers
		p.offered.push(p.unsent.pop())
	}
	return received
}

// answer accepts offers and returns credit.
func (p *peer) answer() {
	sent := 0
	for ; sent < len(p.accepts); sent++ {
		p.control = wire.Header{Frame: wire.Accept}
		if p.control.Seq = p.accepts[sent]; !p.send(&p.control, nil) {
			break
		}
	}
	if sent > 0 {
		p.accepts = slices.Delete(p.accepts, 0, sent)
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
