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

// inbox is the receiving half of a peer's driver.
type inbox struct {
	scratch       []byte  // for a frame that is not a live flow's data
	staging       staging // for one that is a device's
	bytesReceived uint64
}

// receive takes what has come of the next frame, and reports whether anything had.
func (p *peer) receive() bool {
	header, size := p.route.Peek()
	if header == nil || header.Frame == dataFrame && len(p.pending) >= 2*maxPending { // a GPU has fallen behind
		return false
	}
	sys.RaceAcquire()
	h := *header
	f := p.flows[h.Seq]
	if f != nil && f.stage == stopped && h.Frame != endFrame {
		f = nil
	}
	parts, err := p.roomFor(h.Frame, f, size)
	defer clear(parts)
	if err != nil {
		p.fail(err)
		return false
	}
	moved, done := p.route.ReadParts(parts)
	if p.bytesReceived += uint64(moved); done {
		if err := p.handle(&h, f, size); err != nil {
			p.fail(err)
		}
	}
	if moved > 0 || done {
		p.heard()
	}
	return moved > 0 || done
}

// roomFor returns where a frame's payload goes. It is asked anew for each part that comes, so
// that the rest of a frame is thrown away if its flow has been stopped in between.
func (p *peer) roomFor(kind wire.Frame, f *flow, size int) ([][]byte, error) {
	parts := p.parts[:0]
	if kind == listFrame && f != nil {
		if f.request != nil || f.stage != listing || size%pieceSize != 0 || size/pieceSize > f.Pieces-f.listed {
			return nil, fmt.Errorf("%w: a list came that was not due", errProtocol)
		}
		return append(parts, f.pieces[f.listed:][:size/pieceSize].bytes()), nil
	}
	if kind != dataFrame || f == nil {
		if size > maxControl && kind != dataFrame && kind != listFrame {
			return nil, fmt.Errorf("%w: a frame of kind %d has %d bytes", errProtocol, kind, size)
		}
		p.scratch = slices.Grow(p.scratch[:0], size)[:size]
		return append(parts, p.scratch), nil
	}
	var due int
	p.portion, due = f.next.ahead(&p.room, size, transport.MaxParts)
	if f.source || f.stage != moving || f.reader != nil || due != size {
		return nil, fmt.Errorf("%w: %d bytes came that were not due", errProtocol, size)
	}
	if f.region.mem.Device != nil {
		return p.roomInStaging(f, size)
	}
	bytes := f.region.mem.View.Bytes()
	for _, piece := range p.portion {
		parts = append(parts, bytes[piece.Dst:][:piece.Size])
	}
	return parts, nil
}

// handle acts on a frame that has been read. f is its flow, if that is live.
func (p *peer) handle(h *wire.Header, f *flow, size int) (err error) {
	switch h.Frame {
	case beatFrame:
	case leaveFrame:
		p.peerLeaving, p.peerClosing = true, p.peerClosing || h.Count != 0
		p.leave(false)
	case forgetFrame:
		p.route.rma().Unmap(h.Seq)
	case lookupFrame:
		var name text
		if err = wire.Decode(p.scratch, &name); err == nil {
			p.tell(foundFrame, h.Seq, p.agent.find(string(name)))
		}
	case foundFrame:
		var o outcome
		if err = wire.Decode(p.scratch, &o); err == nil && p.lookups[h.Seq] != nil {
			p.lookups[h.Seq] <- &o
			delete(p.lookups, h.Seq)
		}
	case openFrame:
		var o opening
		if err = wire.Decode(slices.Clone(p.scratch), &o); p.flows[h.Seq] != nil || h.Seq%2 == p.lastID%2 {
			err = errors.New("it reused a number")
		} else if err == nil {
			p.open(h.Seq, o)
		}
	default:
		if f != nil { // else it crossed with the flow's end
			err = f.handle(h, size)
		}
	}
	if err != nil {
		return fmt.Errorf("%w: a frame of kind %d: %w", errProtocol, h.Frame, err)
	}
	return nil
}

func (f *flow) handle(h *wire.Header, size int) error {
	payload, atTarget := f.peer.scratch, f.request == nil
	switch kind := h.Frame; {
	case kind == dataFrame && f.region.mem.Device != nil:
		f.next.advance(size)
		f.scatter(size)
	case kind == dataFrame:
		f.next.advance(size)
		f.land(size)
	case kind == listFrame:
		f.pieces = f.pieces[:f.listed+size/pieceSize]
		f.checkList()
	case kind == offerFrame && !f.source && f.stage == moving && !f.offered && f.landed == 0:
		var o rma.Descriptor
		if err := wire.Decode(payload, &o); err != nil {
			return err
		}
		f.take(&o)
	case kind == streamFrame && f.source && f.offered && f.stage == waiting && f.next.left == f.size && uint64(h.Count) < uint64(f.size):
		f.stream(int(h.Count))
	case kind == haveFrame && f.source && f.stage == waiting:
		f.vouch()
	case kind == sealFrame && atTarget && !f.source && f.stage == waiting:
		f.answer(nil)
	case kind == abortFrame && atTarget:
		f.answer(errCancelled)
	case kind == endFrame && !atTarget:
		var o outcome
		if err := wire.Decode(payload, &o); err != nil {
			return err
		}
		f.answered(o.err())
	default:
		return errors.New("it was not due")
	}
	return nil
}
