package onesided

import (
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

const (
	// window bounds the bytes that a small transfer may find ahead of it, and that an abort has to copy.
	window = 4 << 20
	// framesPerPass keeps a driver from sending for long without listening.
	framesPerPass = 4
	// Frames cut blocks at whole pages, where copies are fastest.
	pageSize = 4 << 10
)

// outbox is the sending half of a peer's driver.
type outbox struct {
	control []frame // go before any flow's
	sending turns

	sent, released uint64      // frames
	unreleased     []sentFrame // those in between
	inFlight       int         // bytes in them
	bytesSent      uint64
}

type sentFrame struct {
	size int
	free func() // nil unless it lies in staging memory
}

type frame struct {
	header  wire.Header
	payload []byte
}

func headerOf(kind wire.Frame, id uint64) (h wire.Header) {
	h.Frame, h.Seq = kind, id
	return h
}

// tell queues a frame, whose message may be nil.
func (p *peer) tell(kind wire.Frame, id uint64, message wire.Message) {
	f := frame{header: headerOf(kind, id)}
	if message != nil {
		f.payload = wire.Encode(message)
	}
	p.control = append(p.control, f)
}

func (p *peer) tellCount(kind wire.Frame, id uint64, count int) {
	p.tell(kind, id, nil)
	p.control[len(p.control)-1].header.Count = int64(count)
}

// transmit reports whether it sent anything.
func (p *peer) transmit() bool {
	before := p.sent
	p.flush()
	for frames := 0; !p.settling && p.sendControl() && frames < framesPerPass && p.inFlight < window && p.sending.serve(p.sendPortion); {
		frames++
	}
	if p.sent != before {
		p.flush()
	}
	return p.sent != before
}

func (p *peer) flush() {
	for released := p.route.Flush(); p.released < released && len(p.unreleased) > 0; p.released++ {
		if free := p.unreleased[0].free; free != nil {
			free()
		}
		p.inFlight, p.unreleased = p.inFlight-p.unreleased[0].size, p.unreleased[1:]
	}
}

func (p *peer) send(header wire.Header, size int, parts [][]byte) bool {
	defer clear(parts)
	sys.RaceRelease()
	if p.outHeader = header; !p.route.SendParts(&p.outHeader, parts) {
		return false
	}
	p.sent, p.unreleased, p.inFlight, p.bytesSent = p.sent+1, append(p.unreleased, sentFrame{size: size}), p.inFlight+size, p.bytesSent+uint64(size)
	return true
}

func (p *peer) sendWhole(header wire.Header, payload []byte) bool {
	return p.send(header, len(payload), append(p.parts[:0], payload))
}

// sendControl reports whether it sent all.
func (p *peer) sendControl() bool {
	for len(p.control) > 0 && p.sendWhole(p.control[0].header, p.control[0].payload) {
		p.control[0], p.control = frame{}, p.control[1:]
	}
	return len(p.control) == 0
}

// sendPortion is a flow's turn.
func (p *peer) sendPortion(f *flow) (taken, again bool) {
	if f.stage == listing {
		return p.sendList(f)
	}
	return p.sendData(f)
}

func (p *peer) sendList(f *flow) (taken, again bool) {
	list := f.pieces[f.listed:]
	list = list[:min(len(list), p.route.MaxPayload()/pieceSize)]
	if !p.sendWhole(headerOf(listFrame, f.id), list.bytes()) {
		return false, true
	}
	f.listed += len(list)
	if f.listed < f.Pieces {
		return true, true
	}
	f.leaveTurns()
	f.begin()
	return true, false
}

func (p *peer) sendData(f *flow) (taken, again bool) {
	var size int
	p.portion, size = f.next.ahead(&p.room, p.route.MaxPayload()&^(pageSize-1), transport.MaxParts)
	send := p.sendInPlace
	if f.region.mem.Device != nil {
		send = p.sendGathered
	}
	if !send(f, size) {
		return f.stage == stopped, false
	}
	f.next.advance(size)
	if !f.next.atEnd() {
		return true, true
	}
	f.leaveTurns()
	f.stage = waiting
	return true, false
}

func (p *peer) sendInPlace(f *flow, size int) bool {
	parts, bytes := p.parts[:0], f.region.mem.View.Bytes()
	for _, piece := range p.portion {
		parts = append(parts, bytes[piece.Src:][:piece.Size])
	}
	return p.send(headerOf(dataFrame, f.id), size, parts)
}
