package onesided

import (
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

const (
	// window bounds the bytes that a small transfer may find ahead of it, and that an abort has to copy.
	window = 4 << 20
	// framesPerPass keeps the progress thread from sending for long without receiving, and the other way round.
	framesPerPass = 4
	// Frames cut blocks at whole pages, where copies are fastest.
	pageSize = 4 << 10
	// usualControl is room for most control messages, so that encoding one takes a single allocation.
	usualControl = 64
)

// outbox is the sending half of a peer.
type outbox struct {
	control []frame   // wait to be sent, ahead of any list or data
	sending scheduler // the flows that have a list or data to send

	sent       uint64      // how many frames the connection has taken
	released   uint64      // how many of their payloads it has let go of
	unreleased []sentFrame // the frames in between, oldest first
	inFlight   int         // the bytes in those
	bytesSent  uint64
}

// sentFrame is a frame whose payload the connection may still read.
type sentFrame struct {
	size int
	free func() // nil unless the payload is in a bounce buffer
}

// frame is a control frame that waits to be sent.
type frame struct {
	header  wire.Header
	payload []byte
}

func headerOf(kind wire.Frame, id uint64) (h wire.Header) {
	h.Frame, h.Seq = kind, id
	return h
}

// queueFrame queues a control frame, whose message may be nil.
func (p *peer) queueFrame(kind wire.Frame, id uint64, message wire.Message) {
	f := frame{header: headerOf(kind, id)}
	if message != nil {
		f.payload = wire.AppendEncoded(make([]byte, 0, usualControl), message)
	}
	p.control = append(p.control, f)
}

// queueCount queues a control frame that has only a number, in its header.
func (p *peer) queueCount(kind wire.Frame, id uint64, count int) {
	p.queueFrame(kind, id, nil)
	p.control[len(p.control)-1].header.Count = int64(count)
}

// transmit sends the control frames, and a few frames of flows. It reports whether it sent anything.
func (p *peer) transmit() bool {
	before := p.sent
	p.flush()
	for frames := 0; !p.draining; frames++ {
		if !p.sendControl() || frames == framesPerPass || p.inFlight >= window {
			break
		}
		if !p.sending.serve(p.sendNext) {
			break
		}
	}
	if p.sent != before {
		p.flush()
	}
	return p.sent != before
}

// flush has the connection write what it can, and accounts for the payloads that it has let go of.
func (p *peer) flush() {
	released := p.conn.Flush()
	for p.released < released && len(p.unreleased) > 0 {
		oldest := p.unreleased[0]
		if oldest.free != nil {
			oldest.free()
		}
		p.inFlight -= oldest.size
		p.unreleased = withoutFirst(p.unreleased)
		p.released++
	}
}

// withoutFirst takes the first item out of a queue. A queue that is then empty keeps that room for its next item.
func withoutFirst[T any](queue []T) []T {
	clear(queue[:1])
	if len(queue) == 1 {
		return queue[:0]
	}
	return queue[1:]
}

// send hands one frame to the connection, and reports false if that has no room.
func (p *peer) send(header wire.Header, size int, parts [][]byte) bool {
	defer clear(parts)
	sys.RaceRelease()
	p.outHeader = header
	if !p.conn.SendParts(&p.outHeader, parts) {
		return false
	}
	p.sent++
	p.unreleased = append(p.unreleased, sentFrame{size: size})
	p.inFlight += size
	p.bytesSent += uint64(size)
	return true
}

func (p *peer) sendWhole(header wire.Header, payload []byte) bool {
	return p.send(header, len(payload), append(p.parts[:0], payload))
}

// sendControl sends the queued control frames, and reports whether it sent all.
func (p *peer) sendControl() bool {
	for len(p.control) > 0 && p.sendWhole(p.control[0].header, p.control[0].payload) {
		p.control = withoutFirst(p.control)
	}
	return len(p.control) == 0
}

// sendNext is a flow's turn in the scheduler of sends: one frame of its list, or of its data.
func (p *peer) sendNext(f *flow) (taken, again bool) {
	if f.stage == listing {
		return p.sendList(f)
	}
	return p.sendData(f)
}

func (p *peer) sendData(f *flow) (taken, again bool) {
	var size int
	p.chunk, size = f.next.nextChunk(&p.chunkBuffer, p.conn.MaxPayload()&^(pageSize-1), transport.MaxParts)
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
	f.unschedule()
	f.stage = waiting
	return true, false
}

// sendInPlace sends the chunk straight from a region in host memory.
func (p *peer) sendInPlace(f *flow, size int) bool {
	parts := p.parts[:0]
	for _, piece := range p.chunk {
		parts = append(parts, f.region.mem.Bytes(piece.Src, piece.Size))
	}
	return p.send(headerOf(dataFrame, f.id), size, parts)
}
