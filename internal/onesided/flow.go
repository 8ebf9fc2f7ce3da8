package onesided

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/rma"
)

const (
	// confirmWait is how long an initiator that gives up waits for its target to say that it has too.
	confirmWait = 500 * time.Millisecond
	// Up to this size, sending the data is quicker than the two more messages that an offer takes.
	maxUnoffered = 64 << 10
)

// flow is one end of a transfer. Once it has been handed to its peer's driver, only that touches it.
type flow struct {
	opening
	peer    *peer
	id      uint64
	source  bool     // this end has the data
	request *Request // nil at the target

	region   *Region
	grant    *Grant        // at the target
	released chan struct{} // closed once the region is no longer touched

	inRegion, inGrant node // guarded by the region's lock
	inTurns           node

	pieces pieceList
	listed int // pieces sent, or at the target checked
	size   int
	stage  stage
	next   cursor // to send, to receive or to read
	landed int    // bytes at the destination

	reader   rma.Reader // while this end reads an offer
	offered  bool
	lent     int        // bytes that the other end reads for itself
	gathered *gpu.Block // the next portion of a source on a device

	cause error // why the initiator gave up
	stops []func() bool
}

type stage uint8

const (
	listing stage = iota
	moving
	waiting // for the other end's word
	stopped // it has let go of its region
)

func (p *peer) newFlow(source bool, o opening) *flow {
	f := &flow{peer: p, source: source, opening: o, released: make(chan struct{})}
	f.inRegion.flow, f.inGrant.flow, f.inTurns.flow = f, f, f
	return f
}

func (f *flow) initiate() {
	p := f.peer
	if p.leaving && p.err == nil {
		f.conclude(errLeaving)
		return
	}
	f.id = p.newID()
	p.flows[f.id] = f
	f.stops = append(f.stops, context.AfterFunc(f.request.ctx, func() {
		p.post(func() { f.abort(f.request.ctx.Err()) })
	}))
	p.tell(openFrame, f.id, &f.opening)
	if f.Pieces == 0 {
		f.begin()
	} else {
		p.sending.join(f)
	}
}

// open makes the target's end of a flow.
func (p *peer) open(id uint64, o opening) {
	f := p.newFlow(!o.Push, o)
	f.id = id
	var err error
	switch r := p.agent.region(o.Name); {
	case r == nil:
		err = ErrUnknownRegion
	case r.ref.generation != o.Generation:
		err = describe("the handle is stale: the name has been registered anew", ErrStale)
	case o.Notify && !p.agent.events.reserve():
		err = ErrBacklog
	default:
		if err = r.admit(f, o.Grant); err != nil && o.Notify {
			p.agent.events.unreserve()
		}
	}
	if err != nil {
		p.tell(endFrame, id, outcomeOf(err))
		return
	}
	p.flows[id], f.pieces = f, newList(o.Pieces)
	f.checkList()
}

// checkList checks the pieces that have come since the last call, and begins once all have.
func (f *flow) checkList() {
	var open span // the last piece's, which most often has the next too
	for _, piece := range f.pieces[f.listed:] {
		offset := piece.Dst
		if f.size += piece.Size; f.source {
			offset = piece.Src
		}
		if !open.covers(offset, piece.Size) {
			open = f.grant.spanAt(offset)
		}
		if !open.covers(offset, piece.Size) {
			f.answer(fmt.Errorf("%w: %d bytes at offset %d are not all open to this handle", ErrOutOfBounds, piece.Size, offset))
			return
		}
	}
	if f.listed = len(f.pieces); f.listed == f.Pieces {
		f.begin()
	}
}

// begin starts the data on its way, once this end has sent or checked the whole list.
func (f *flow) begin() {
	f.stage, f.next = moving, cursor{rest: f.pieces, left: f.size}
	if !f.source {
		f.land(0)
		return
	}
	if f.size > maxUnoffered || f.region.mem.Device != nil && f.size > 0 {
		if o := f.peer.route.rma().Export(f.region.mem, f.size/len(f.pieces)); o != nil {
			f.offered, f.stage, f.lent = true, waiting, f.size
			f.peer.tell(offerFrame, f.id, o)
			return
		}
	}
	f.stream(0)
}

// stream has the source send the data from some byte on.
func (f *flow) stream(from int) {
	f.lent = from
	if f.next.advance(from); f.next.atEnd() {
		f.stage = waiting
		return
	}
	f.stage = moving
	f.peer.sending.join(f)
}

// land counts bytes that have reached the destination.
func (f *flow) land(bytes int) {
	if f.landed += bytes; f.landed < f.size {
		return
	}
	if f.stage, f.reader = waiting, nil; f.request == nil && !f.offered {
		f.answer(nil)
	} else {
		f.peer.tell(haveFrame, f.id, nil)
	}
}

// vouch is the source's reply to a destination that has all: the region has been held throughout.
func (f *flow) vouch() {
	f.peer.bytesLent += uint64(f.lent)
	if f.request == nil {
		f.answer(nil)
	} else {
		f.peer.tell(sealFrame, f.id, nil)
	}
}

// answer ends a flow at its target.
func (f *flow) answer(err error) {
	p := f.peer
	if err == nil && f.Notify { // before the region is let go, so that no note follows a Revoke
		p.agent.events.add(Event{Kind: Notified, Peer: p.address, Region: f.Name, Note: f.Note})
	}
	f.release(err != nil)
	delete(p.flows, f.id)
	p.tell(endFrame, f.id, outcomeOf(err))
}

// abort ends a flow for a reason of this end's.
func (f *flow) abort(why error) {
	p := f.peer
	switch {
	case f.stage == stopped:
	case f.request == nil:
		f.answer(why)
	default:
		f.cause = why
		f.release(true)
		p.tell(abortFrame, f.id, nil)
		if !f.Push && !f.Notify { // nothing can happen at the target
			f.conclude(why)
			return
		}
		f.stops = append(f.stops, time.AfterFunc(confirmWait, func() {
			p.post(func() { f.conclude(f.inDoubt(why)) })
		}).Stop)
	}
}

func (f *flow) inDoubt(err error) error {
	if !f.Push {
		return err
	}
	return fmt.Errorf("%w (%w)", err, ErrUnconfirmed)
}

// answered ends a flow at its initiator, with the target's word.
func (f *flow) answered(err error) {
	if f.cause != nil && (err != nil || !f.Push && errors.Is(f.cause, ErrRevoked)) {
		err = f.cause
	}
	f.conclude(err)
}

func (f *flow) conclude(err error) {
	if operation.Ended(f.request.done) {
		return
	}
	f.release(err != nil)
	delete(f.peer.flows, f.id)
	for _, stop := range f.stops {
		stop()
	}
	f.request.end(err)
	f.peer.told = true
}

// release makes sure that nothing touches the region for this flow again. Early says that data may be on its way.
func (f *flow) release(early bool) {
	if f.stage == stopped {
		return
	}
	if early && f.source {
		f.peer.route.ReleaseBuffers()
		if f.offered {
			f.region.interrupted.Store(true)
		}
	}
	if f.request == nil && f.Notify {
		f.peer.agent.events.unreserve()
	}
	f.leaveTurns()
	f.peer.recall(f)
	f.dropGathered()
	if !early { // else a link may still be sending it
		f.pieces.recycle()
	}
	f.stage, f.pieces, f.next, f.reader = stopped, nil, cursor{}, nil
	f.region.takeBack(f)
	close(f.released)
}
