package onesided

import "slices"

// reader copies from a peer's region straight to a local one.
type reader interface {
	// portion returns the most bytes and pieces for one read.
	portion() (bytes, pieces int)
	// read copies, or starts to. It reports false if there is no room yet. The receipt is nil if the copy is complete.
	read(pieces pieceList) (started bool, r receipt, err error)
}

// receipt stands for a copy that goes on by itself.
type receipt interface {
	// Done reports whether all has landed. After an error nothing more will.
	Done() (bool, error)
	// Cancel returns once nothing more can land.
	Cancel()
}

// readings is the part of a peer's driver that takes up offers.
type readings struct {
	reading turns
	pending []pendingRead // oldest first
}

type pendingRead struct {
	receipt
	flow *flow
	size int
}

const maxPending = 16

// take has the destination read an offer.
func (f *flow) take(o *offer) {
	if f.offered, f.reader = true, f.peer.route.reader(o, f.region); f.reader == nil {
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
		case f.region.device != nil:
			f.abort(gpuFailed(err))
		default:
			f.fallBack()
		}
	}
	return len(p.pending) < maxPending && p.reading.serve(p.readPortion) || moved
}

// readPortion is a flow's turn.
func (p *peer) readPortion(f *flow) (taken, again bool) {
	bytes, count := f.reader.portion()
	pieces, size := f.next.ahead(&p.room, bytes, count)
	switch started, r, err := f.reader.read(pieces); {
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
