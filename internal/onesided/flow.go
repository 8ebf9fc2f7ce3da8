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
	// confirmWait is how long an initiator that gives up waits for its target to say that it has stopped too.
	confirmWait = 500 * time.Millisecond
	// eagerLimit is the size up to which sending the data is quicker than the two more messages of a rendezvous.
	eagerLimit = 64 << 10
)

// flow is one end of one transfer. Once it has been posted to its link's progress thread, only that thread touches it,
// but for the fields that say otherwise.
type flow struct {
	openMessage // what the initiator has asked for
	peer        *peer
	id          uint64   // the same at both ends
	source      bool     // this end has the data
	request     *Request // nil at the target

	region   *Region
	grant    *Grant        // that admitted it; nil at the initiator
	released chan struct{} // closed once the flow no longer touches the region; any goroutine may wait for it

	inRegion, inGrant flowNode // guarded by the region's lock
	inScheduler       flowNode

	list        transferList
	listed      int  // how many of its entries the initiator has sent, or the target has checked
	checked     int  // at the target, how many bytes those move
	withholding bool // the initiator has withheld its list, and has had no answer
	stage       stage
	next        cursor // the next byte to send, to receive or to read
	landed      int    // how many bytes are in place, at the destination

	rendezvous bool               // a descriptor has been sent or received
	reader     *rma.SegmentReader // set while the destination reads the source's memory
	readByPeer int                // at the source, how many bytes the destination reads for itself
	gathered   *gpu.Block         // the next chunk of a source on a GPU, in a bounce buffer
	head       *gpu.Head          // of a pull to a GPU; may be nil
	awaitsHead bool               // the goroutine that started the flow is still reading the list, to pack its head

	cause error         // why the initiator gave up
	stops []func() bool // cancel the callbacks of the request's context and of timers
}

// stage is how far a flow has got.
type stage uint8

const (
	listing stage = iota // the list is on its way to the target
	moving               // this end is sending, receiving or reading the data
	waiting              // this end has done its part, and waits for a message from the other
	stopped              // the flow has let go of its region
)

// atTarget reports whether the peer started the transfer.
func (f *flow) atTarget() bool { return f.request == nil }

func (p *peer) newFlow(source bool, o openMessage) *flow {
	f := &flow{peer: p, source: source, openMessage: o, released: make(chan struct{})}
	f.inRegion.flow, f.inGrant.flow, f.inScheduler.flow = f, f, f
	return f
}

// initiate is the command that starts a flow at its initiator.
func (f *flow) initiate() {
	p := f.peer
	if p.unlinking && p.err == nil {
		f.endAtInitiator(errUnlinking)
		return
	}
	f.id = p.newID()
	p.flows[f.id] = f
	f.stops = append(f.stops, context.AfterFunc(f.request.ctx, func() {
		p.post(func() { f.abort(f.request.ctx.Err()) })
	}))
	f.Withheld = f.shouldWithhold()
	p.queueFrame(openFrame, f.id, &f.openMessage)
	switch {
	case f.Entries == 0:
		f.begin()
	case f.Withheld:
		f.withholding = true
	default:
		p.sending.add(f)
	}
}

// open makes the target's end of a flow, or refuses the transfer.
func (p *peer) open(id uint64, o openMessage) {
	f := p.newFlow(!o.Push, o)
	f.id = id
	r := p.agent.empty
	if o.Name != "" {
		r = p.agent.region(o.Name)
	}
	var err error
	switch {
	case r == nil:
		err = ErrUnknownRegion
	case r.ref.generation != o.Generation:
		err = errorOfKind("the handle is stale: the name has been registered anew", ErrStale)
	case !o.describes(r):
		err = errorOfKind("the handle does not have the region's size and layout", ErrOutOfBounds)
	case o.Notify && !p.agent.events.reserve():
		err = ErrBacklog
	default:
		err = r.admitPeer(f, o.Grant)
		if err != nil && o.Notify {
			p.agent.events.unreserve()
		}
	}
	if err != nil {
		p.queueFrame(endFrame, id, resultOf(err))
		return
	}
	p.flows[id] = f
	f.list = o.newList()
	if f.Entries == 0 {
		f.begin()
	} else if f.Withheld {
		f.answerWithheld()
	}
}

// begin starts the data on its way, once this end has sent or checked the whole list.
func (f *flow) begin() {
	f.stage = moving
	f.rewind()
	if !f.source {
		f.land(0)
		return
	}
	f.offerRendezvous()
	if !f.rendezvous {
		f.sendEager(0)
	}
}

// rewind puts the cursor at the start of the list.
func (f *flow) rewind() { f.next = cursor{f.list, position{left: f.Size}} }

// offerRendezvous has the source send a descriptor, unless the data should be eager.
// For device memory it tries at any size, since eager data needs a bounce buffer.
func (f *flow) offerRendezvous() {
	onDevice := f.region.mem.Device != nil
	if f.Size == 0 || f.Size <= eagerLimit && !onDevice {
		return
	}
	export := f.region.mem.Export(f.peer.conn.rma(), f.Size/f.Entries)
	if export == nil {
		return
	}
	f.rendezvous = true
	f.stage = waiting
	f.rewind()
	f.readByPeer = f.Size
	if onDevice {
		f.peer.deviceOffers++
	}
	f.peer.queueFrame(descriptorFrame, f.id, export)
}

// sendEager has the source send the data in frames, from a given byte on. The destination has read what lies before that.
func (f *flow) sendEager(from int) {
	f.readByPeer = from
	f.next.advance(from)
	if f.next.atEnd() {
		f.stage = waiting
		return
	}
	f.stage = moving
	f.peer.sending.add(f)
}

// land counts bytes that are in place at the destination, and tells the source once all are.
func (f *flow) land(bytes int) {
	f.landed += bytes
	if f.landed < f.Size {
		return
	}
	f.stage = waiting
	f.reader = nil
	if f.atTarget() && !f.rendezvous {
		f.endAtTarget(nil)
	} else {
		f.peer.queueFrame(doneFrame, f.id, nil)
	}
}

// confirm is the source's reply to a destination that has all the data. It says that the source has held its region
// throughout, so that the data is good.
func (f *flow) confirm() {
	f.peer.bytesReadByPeer += uint64(f.readByPeer)
	if f.atTarget() {
		f.endAtTarget(nil)
	} else {
		f.peer.queueFrame(confirmFrame, f.id, nil)
	}
}

// endAtTarget ends a flow at its target, and sends the result to the initiator.
func (f *flow) endAtTarget(err error) {
	p := f.peer
	if err == nil && f.Notify { // before the region is let go, so that no note follows a Revoke
		p.agent.events.add(Event{Kind: Notified, Peer: p.address, Region: f.Name, Note: f.Note})
	}
	f.release(err != nil)
	delete(p.flows, f.id)
	p.queueFrame(endFrame, f.id, resultOf(err))
}

// abort ends a flow for a reason of this end's: a cancellation, a revocation or a GPU's failure. The region is free
// on return. An initiator's request may end later, when the target has confirmed or confirmWait has passed.
func (f *flow) abort(why error) {
	p := f.peer
	switch {
	case f.stage == stopped:
	case f.atTarget():
		f.endAtTarget(why)
	default:
		f.cause = why
		f.release(true)
		p.queueFrame(abortFrame, f.id, nil)
		if !f.Push && !f.Notify { // nothing can happen at the target
			f.endAtInitiator(why)
			return
		}
		f.stops = append(f.stops, time.AfterFunc(confirmWait, func() {
			p.post(func() { f.endAtInitiator(f.unconfirmed(why)) })
		}).Stop)
	}
}

// unconfirmed adds [ErrUnconfirmed] to the error of a push, whose data may still land at the target.
func (f *flow) unconfirmed(err error) error {
	if !f.Push {
		return err
	}
	return fmt.Errorf("%w (%w)", err, ErrUnconfirmed)
}

// handleResult ends a flow at its initiator, with the result that the target has sent. If the initiator had given up, its
// own reason takes the place of any error. A pull whose local region was revoked fails in any case.
func (f *flow) handleResult(err error) {
	if f.cause != nil && (err != nil || !f.Push && errors.Is(f.cause, ErrRevoked)) {
		err = f.cause
	}
	f.endAtInitiator(err)
}

// endAtInitiator ends a flow at its initiator, and completes the request. Later calls do nothing.
func (f *flow) endAtInitiator(err error) {
	if operation.Ended(f.request.done) {
		return
	}
	f.release(err != nil)
	delete(f.peer.flows, f.id)
	for _, stop := range f.stops {
		stop()
	}
	f.request.end(err)
	f.peer.wokeCaller = true
}

// release makes sure that nothing touches the region for this flow again. Early says that data may still be on its way.
func (f *flow) release(early bool) {
	if f.stage == stopped {
		return
	}
	if early && f.source {
		f.peer.conn.ReleaseBuffers() // frames that it still has to send must not point into the region
		if f.rendezvous {
			f.region.interrupted.Store(true)
		}
	}
	if f.source && f.rendezvous && f.region.mem.Device != nil {
		f.peer.deviceOffers--
	}
	if f.atTarget() && f.Notify {
		f.peer.agent.events.unreserve()
	}
	f.unschedule()
	f.peer.cancelReads(f)
	f.dropGathered()
	f.head.Drop()
	if !early && !f.awaitsHead { // if it is early, the connection may still be sending the list
		f.list.recycle()
	}
	f.stage = stopped
	f.list = nil
	f.next = cursor{}
	f.reader = nil
	f.region.removeFlow(f)
	close(f.released)
}
