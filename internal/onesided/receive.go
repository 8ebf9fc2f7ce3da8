package onesided

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/rma"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

var errProtocol = errors.New("it broke the protocol")

// inbox is the receiving half of a peer.
type inbox struct {
	scratch       []byte       // takes any payload that is not a live flow's list or data
	bounce        bounceBuffer // takes data for a region on a GPU
	bytesReceived uint64
}

// receive reads what has come of the next frame, and handles the frame if it is then complete.
// It reports whether anything had come.
func (p *peer) receive() bool {
	header, size := p.conn.Peek()
	if header == nil || header.Frame == dataFrame && len(p.pending) >= 2*maxPending { // a GPU has fallen behind
		return false
	}
	sys.RaceAcquire()
	h := *header
	f := p.flows[h.Seq]
	if f != nil && f.stage == stopped && h.Frame != endFrame {
		f = nil
	}
	parts, err := p.payloadBuffers(h.Frame, f, size)
	defer clear(parts)
	if err != nil {
		p.fail(err)
		return false
	}
	moved, done := p.conn.ReadParts(parts)
	p.bytesReceived += uint64(moved)
	if done {
		if err := p.handle(&h, f, size); err != nil {
			p.fail(err)
		}
	}
	if moved > 0 || done {
		p.heard()
	}
	return moved > 0 || done
}

// payloadBuffers returns where a frame's payload goes. It is asked again for each part that comes, so that the rest of a
// frame is discarded if its flow has been stopped in between.
func (p *peer) payloadBuffers(kind wire.Frame, f *flow, size int) ([][]byte, error) {
	parts := p.parts[:0]
	if kind == listFrame && f != nil {
		payload, err := f.listPayload(size)
		return append(parts, payload), err
	}
	if kind != dataFrame || f == nil {
		if size > maxControl && kind != dataFrame && kind != listFrame && kind != descriptorFrame {
			return nil, fmt.Errorf("%w: a frame of kind %d has %d bytes", errProtocol, kind, size)
		}
		p.scratch = slices.Grow(p.scratch[:0], size)[:size]
		return append(parts, p.scratch), nil
	}
	due := -1
	if !f.source && f.stage == moving && f.reader == nil {
		p.chunk, due = f.next.nextChunk(&p.chunkBuffer, size, transport.MaxParts)
	}
	if due != size {
		return nil, fmt.Errorf("%w: %d bytes came that were not due", errProtocol, size)
	}
	if f.region.mem.Device != nil {
		return p.bouncePayload(f, size)
	}
	for _, piece := range p.chunk {
		parts = append(parts, f.region.mem.Bytes(piece.Dst, piece.Size))
	}
	return parts, nil
}

// handle acts on a frame that has been read. f is its flow, if that is live.
func (p *peer) handle(h *wire.Header, f *flow, size int) (err error) {
	switch h.Frame {
	case heartbeatFrame:
	case unlinkFrame:
		p.peerUnlinking = true
		p.peerClosing = p.peerClosing || h.Count != 0
		p.beginUnlink(false)
	case unmapFrame:
		p.conn.rma().Unmap(h.Seq)
	case lookupFrame:
		var name textMessage
		err = wire.Decode(p.scratch, &name)
		if err == nil {
			p.queueFrame(lookupResultFrame, h.Seq, p.agent.answerLookup(string(name)))
		}
	case lookupResultFrame:
		var o result
		err = wire.Decode(p.scratch, &o)
		if err == nil && p.lookups[h.Seq] != nil {
			p.lookups[h.Seq] <- &o
			delete(p.lookups, h.Seq)
		}
	case openFrame:
		var o openMessage
		err = wire.Decode(slices.Clone(p.scratch), &o) // a copy, since the note will point into it
		if p.flows[h.Seq] != nil || h.Seq%2 == p.lastID%2 {
			err = errors.New("it reused a number")
		} else if err == nil {
			p.open(h.Seq, o)
		}
	default:
		if f != nil { // otherwise the frame has crossed with the flow's end
			err = f.handle(h, size)
		}
	}
	if err != nil {
		return fmt.Errorf("%w: a frame of kind %d: %w", errProtocol, h.Frame, err)
	}
	return nil
}

// handle acts on a frame of this flow. A frame that is not due at the flow's stage breaks the protocol.
func (f *flow) handle(h *wire.Header, size int) error {
	payload := f.peer.scratch
	switch kind := h.Frame; {
	case kind == dataFrame && f.region.mem.Device != nil:
		f.next.advance(size)
		f.scatter(size)
	case kind == dataFrame:
		f.next.advance(size)
		f.land(size)
	case kind == listFrame:
		f.checkList(size)
	case kind == listRequestFrame && f.withholding:
		f.withholding = false
		f.peer.sending.add(f)
	case kind == descriptorFrame && f.takesDescriptor():
		var export rma.Export
		if err := wire.Decode(payload, &export); err != nil {
			return err
		}
		f.startReading(&export)
	case kind == fallbackFrame && f.source && f.rendezvous && f.stage == waiting && f.next.left == f.Size &&
		f.listed == f.Entries && uint64(h.Count) < uint64(f.Size):
		f.sendEager(int(h.Count))
	case kind == doneFrame && f.source && f.stage == waiting:
		f.confirm()
	case kind == confirmFrame && f.atTarget() && !f.source && f.stage == waiting:
		f.endAtTarget(nil)
	case kind == abortFrame && f.atTarget():
		f.endAtTarget(errCancelled)
	case kind == endFrame && !f.atTarget():
		var o result
		if err := wire.Decode(payload, &o); err != nil {
			return err
		}
		f.handleResult(o.err())
	default:
		return errors.New("it was not due")
	}
	return nil
}
