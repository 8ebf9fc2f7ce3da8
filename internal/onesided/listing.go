package onesided

import (
	"fmt"
)

// The initiator sends its list to the target, which checks it against the grant. The target of a pull can do without
// the list if the grant opens its whole region, and if the initiator reads the data for itself. A GPU reads so fast
// that the list would take a good part of the time. So an initiator that expects both withholds the list, and the
// target answers the open frame with a descriptor. If it cannot, or if the initiator falls back, the list is sent after all.

// firstListFrame is the size of a list's first frame, after which the frames double.
// So the target checks one while the next is written.
const firstListFrame = 16 << 10

// minWithheld is the number of entries from which sending them takes longer than the round trip that withholding may cost.
const minWithheld = 256

// shouldWithhold reports whether an initiator should keep its list back.
func (f *flow) shouldWithhold() bool {
	return f.pullsToLocalGPU() && f.Grant == defaultGrant && f.Entries >= minWithheld
}

// pullsToLocalGPU reports whether an initiator pulls into device memory from an agent on its host.
func (f *flow) pullsToLocalGPU() bool {
	_, local := f.peer.conn.(*localConn)
	return local && !f.Push && f.region.mem.Device != nil
}

// answerWithheld has the target offer a rendezvous without the list if it may, and otherwise ask for the list.
func (f *flow) answerWithheld() {
	if f.source && f.grant.id == defaultGrant {
		f.offerRendezvous()
	}
	if !f.rendezvous {
		f.peer.queueFrame(listRequestFrame, f.id, nil)
	}
}

// describe fills in the fields that describe a list.
func (o *openMessage) describe(l transferList) {
	switch l := l.(type) {
	case pieceList:
		o.Entries = len(l)
		o.Size = l.size()
	case *blockList:
		o.Entries = len(l.pairs)
		o.Size = l.bytes(len(l.pairs))
		o.Shape = &l.blockShape
	}
}

// newList returns the list that the message describes, with entries that have yet to be filled in.
func (o *openMessage) newList() transferList {
	if o.Shape != nil {
		return &blockList{*o.Shape, pairPool.get(o.Entries)}
	}
	return pieceList(piecePool.get(o.Entries))
}

// describes reports whether the initiator has checked its list against the size and the layout that a region really has.
func (o *openMessage) describes(r *Region) bool {
	return o.RegionSize == r.ref.size && (o.Shape == nil || *o.Shape.layoutAt(!o.Push) == r.ref.layout)
}

// sendList is a flow's turn in the scheduler of sends, while it is listing.
func (p *peer) sendList(f *flow) (taken, again bool) {
	all, entrySize := f.list.entries()
	sent := f.listed * entrySize
	entries := min(f.Entries-f.listed, min(sent+firstListFrame, p.conn.MaxPayload())/entrySize)
	if !p.sendWhole(headerOf(listFrame, f.id), all[sent:][:entries*entrySize]) {
		return false, true
	}
	f.listed += entries
	if f.listed < f.Entries {
		return true, true
	}
	f.unschedule()
	if f.rendezvous {
		f.askForEager()
	} else {
		f.begin()
	}
	return true, false
}

// listPayload returns where the payload of a list frame goes.
func (f *flow) listPayload(size int) ([]byte, error) {
	all, entrySize := f.list.entries()
	rest := all[f.listed*entrySize:]
	if !f.atTarget() || size == 0 || size%entrySize != 0 || size > len(rest) {
		return nil, fmt.Errorf("%w: a list came that was not due", errProtocol)
	}
	return rest[:size], nil
}

// checkList checks the next bytes of the list against the grant. It begins the flow once all have come, unless that has begun.
func (f *flow) checkList(bytes int) {
	_, entrySize := f.list.entries()
	end := f.listed + bytes/entrySize
	size, err := f.list.check(f.grant, f.source, f.listed, end)
	f.listed = end
	f.checked += size
	switch {
	case err != nil:
		f.endAtTarget(err)
	case f.listed < f.Entries:
	case f.checked != f.Size:
		f.endAtTarget(fmt.Errorf("the list has %d bytes, and %d were announced", f.checked, f.Size))
	case f.stage == listing:
		f.begin()
	}
}
