package onesided

import (
	"slices"

	"github.com/tutti-ccl/tutti/internal/rma"
)

// readings is the part of a peer's driver that takes up offers.
type readings struct {
	reading turns
	pending []pendingRead // oldest first
}

type pendingRead struct {
	rma.Completion
	flow *flow
	size int
}

const maxPending = 16

// take has the destination read an offer.
func (f *flow) take(o *rma.Descriptor) {
	if f.offered, f.reader = true, f.peer.route.rma().Map(o, f.region.mem); f.reader == nil {
		f.fallBack()
		return
	}
	f.peer.reading.join(f)
}

// fallBack asks for the rest as frames, which outlive any path.
func (f *flow) fallBack() {
	f.leaveTurns()
	f.peer.recall(f)
	f.reader, f.next = nil, cursor{rest: f.pieces, left: f.size}
	f.next.advance(f.landed)
	f.peer.tellCount(streamFrame, f.id, f.landed)
}

// read reports whether any reading moved.
func (p *peer) read() (moved bool) {
	for len(p.pending) > 0 {
		oldest := p.pending[0]
		done, err := oldest.Done()
		if !done && err == nil {
			break
		}
		moved, p.pending = true, slices.Delete(p.pending, 0, 1)
		switch f := oldest.flow; {
		case done && f.reader != nil:
			p.bytesRead += uint64(oldest.size)
			fallthrough
		case done:
			f.land(oldest.size)
		case f.region.mem.Device != nil:
			f.abort(gpuFailed(err))
		default:
			f.fallBack()
		}
	}
	return len(p.pending) < maxPending && p.reading.serve(p.readPortion) || moved
}

// readPortion is a flow's turn.
func (p *peer) readPortion(f *flow) (taken, again bool) {
	bytes, count := f.reader.Limits()
	pieces, size := f.next.ahead(&p.room, bytes, count)
	switch started, r, err := f.reader.Read(pieces); {
	case err != nil:
		f.fallBack()
		return true, false
	case !started:
		return false, true
	case r != nil:
		f.next.advance(size)
		p.pending = append(p.pending, pendingRead{r, f, size})
	default:
		f.next.advance(size)
		p.bytesRead += uint64(size)
		f.land(size)
	}
	if f.next.atEnd() {
		f.leaveTurns()
		return true, false
	}
	return true, true
}

// recall returns once no read of a flow's can land any more.
func (p *peer) recall(f *flow) {
	p.pending = slices.DeleteFunc(p.pending, func(r pendingRead) bool {
		if r.flow == f {
			r.Cancel()
		}
		return r.flow == f
	})
}
