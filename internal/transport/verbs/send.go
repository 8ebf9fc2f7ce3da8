package verbs

import (
	"slices"
	"unsafe"
)

// minInPlace is the size from which registered memory is offered in place. Below it, the copies through
// the rings take less time than the round trips of an offer and of the rendezvous before it.
const minInPlace = 64 << 10

// maxInRing is the size of the largest part that takes the ring, if that is large enough. It is a frame of minInPlace bytes.
const maxInRing = minInPlace + 1<<10

// maxUnstriped is the size up to which a write is not worth spreading, and takes the first rail.
const maxUnstriped = 1 << 10

// sender is the sending half of a stream. Its positions and counts only rise.
type sender struct {
	table  *table
	ring   []byte // its size is a power of two
	remote uint64 // the address of the peer's table, which its ring follows

	writes            uint64 // of data and of offers
	sent, taken       uint64 // bytes put in the ring, and read from there by the peer
	offered, finished uint64 // offers made, and finished with by the peer
	lastInPlace       uint64 // offered, after the last offer of the caller's own memory

	slots [maxOffers][]byte // the slot of each unfinished offer, or nil
	held  int               // how many of those there are

	blocked uint64 // one more than what activity returned when a write last had to wait; 0 if the last did not
}

func (o *sender) room() int { return len(o.ring) - int(o.sent-o.taken) }

func (o *sender) takeRingCredit(count uint64) bool {
	o.taken += (count - o.taken) & countMask
	return o.taken <= o.sent
}

func (s *Stream) takeOffersCredit(count uint64) bool {
	finished := s.out.finished + (count-s.out.finished)&countMask
	if finished > s.out.offered {
		return false
	}
	s.returnSendSlots(finished)
	return true
}

// returnSendSlots finishes the offers up to a count.
func (s *Stream) returnSendSlots(finished uint64) {
	o := &s.out
	for ; o.finished < finished; o.finished++ {
		if slot := &o.slots[o.finished%maxOffers]; *slot != nil {
			s.slots.sending.put(*slot)
			*slot = nil
			o.held--
		}
	}
}

// activity returns a number that rises with everything that a write may be waiting for.
func (s *Stream) activity() uint64 {
	sum := s.out.taken + s.out.finished
	for _, r := range s.rails {
		sum += r.completed
	}
	return sum
}

func (s *Stream) writable() bool { return s.out.blocked != s.activity()+1 }

// isLarge reports whether a part is offered even if it has to be copied to a slot for that.
func (s *Stream) isLarge(part []byte) bool { return len(part) > min(len(s.out.ring)/2, maxInRing) }

// mayBeOffered reports whether a part is large enough to be offered if it is in registered memory.
func (s *Stream) mayBeOffered(part []byte) bool {
	return s.isLarge(part) || s.inPlace && len(part) >= minInPlace
}

// SendsInPlace implements transport.Stream.
func (s *Stream) SendsInPlace(part []byte) bool {
	return s.mayBeOffered(part) && s.pinHost(part, new([maxRails]keys))
}

// Write implements transport.Stream.
func (s *Stream) Write(parts [][]byte) (written int) {
	s.out.blocked = 0
	for len(parts) > 0 && s.err == nil {
		n := s.writeNext(parts)
		if n == 0 {
			if s.makeRoom() {
				continue
			}
			s.out.blocked = s.activity() + 1
			break
		}
		written += n
		parts = skip(parts, n)
	}
	s.flush()
	return written
}

// makeRoom posts what is staged and looks for credit. It reports whether a write that had to wait is worth trying again.
func (s *Stream) makeRoom() bool {
	before := s.activity()
	staged := slices.ContainsFunc(s.rails, func(r *rail) bool { return r.staged > 0 })
	s.flush()
	s.reap()
	return staged || s.activity() != before
}

// skip returns what is left of parts after some bytes.
func skip(parts [][]byte, bytes int) [][]byte {
	for len(parts) > 0 && bytes >= len(parts[0]) {
		bytes -= len(parts[0])
		parts = parts[1:]
	}
	if bytes > 0 {
		parts[0] = parts[0][bytes:]
	}
	return parts
}

// writeNext stages one write for the first bytes of parts, and returns their number. That is 0 if it must wait.
func (s *Stream) writeNext(parts [][]byte) int {
	part := parts[0]
	if !s.mayBeOffered(part) {
		return s.writeToRing(parts)
	}
	if !s.hasRoomForOffer() {
		return 0
	}
	var byRail [maxRails]keys
	if s.pinHost(part, &byRail) {
		return s.offerInPlace(part, &byRail)
	}
	if s.isLarge(part) {
		// Without a slot it is better to wait for one of this stream's own than to trickle through the ring.
		if n := s.offerInSlot(part); n > 0 || s.out.held > 0 {
			return n
		}
	}
	return s.writeToRing(parts)
}

// writeToRing copies the first part to the ring, and the small ones that follow it, as far as one write goes.
// With four writes to a ring, each end copies while the adapters work.
func (s *Stream) writeToRing(parts [][]byte) (n int) {
	o := &s.out
	offset := int(o.sent) & (len(o.ring) - 1)
	segment := o.ring[offset:]
	segment = segment[:min(len(segment), o.room(), len(o.ring)/4)]
	for i := 0; i < len(parts) && n < len(segment) && (i == 0 || !s.mayBeOffered(parts[i])); i++ {
		n = min(n+len(parts[i]), len(segment))
	}
	r := s.rails[0]
	if n > maxUnstriped {
		r = s.rails[s.leastLoaded(outgoing)]
	}
	if n == 0 || !r.hasRoom(1) {
		return 0
	}
	for room := segment[:n]; len(room) > 0; parts = parts[1:] {
		room = room[copy(room, parts[0]):]
	}
	r.stageWrite(segment[:n], o.remote+tableSize+uint64(offset), noticeOf(dataNotice, o.writes))
	if n > maxUnstriped {
		r.addLoad(outgoing, n)
	}
	o.writes++
	o.sent += uint64(n)
	s.copied += uint64(n)
	if n == len(o.ring)/4 { // the adapter should not wait for the next copy
		s.flush()
	}
	return n
}

func (s *Stream) hasRoomForOffer() bool {
	return s.out.offered-s.out.finished < maxOffers && s.rails[0].hasRoom(1)
}

func (s *Stream) offerInPlace(part []byte, byRail *[maxRails]keys) int {
	s.stageOffer(part, byRail)
	s.out.lastInPlace = s.out.offered
	return len(part)
}

// offerInSlot copies the start of a part to a slot and offers that. It returns 0 if the stream may have no slot now.
func (s *Stream) offerInSlot(part []byte) int {
	o := &s.out
	slot := s.slots.sending.take(o.held)
	if slot == nil {
		return 0
	}
	o.slots[o.offered%maxOffers] = slot
	o.held++
	size := len(part)
	if size > slotSize && !s.isLarge(part[slotSize:]) {
		size /= 2 // so that no rest is left for the ring, out of which the receiver must copy
	}
	size = copy(slot, part[:size])
	s.copied += uint64(size)
	var byRail [maxRails]keys
	for i, r := range s.rails {
		byRail[i] = r.slotKeys
	}
	s.stageOffer(slot[:size], &byRail)
	s.flush()
	return size
}

func (s *Stream) stageOffer(bytes []byte, byRail *[maxRails]keys) {
	o := &s.out
	entry := &o.table[o.offered%maxOffers].offer
	entry.after, entry.address, entry.length = o.sent, uint64(addressOf(&bytes[0])), uint64(len(bytes))
	for i := range s.rails {
		entry.keys[i] = byRail[i].remote
	}
	used := unsafe.Slice((*byte)(unsafe.Pointer(entry)), int(unsafe.Offsetof(entry.keys))+4*len(s.rails))
	s.rails[0].stageWrite(used, o.remote+uint64(s.private.Offset(used)), noticeOf(offerNotice, o.writes))
	o.writes++
	o.offered++
}

// WriteDevice implements transport.Stream.
func (s *Stream) WriteDevice(part []byte) int {
	s.reap()
	var byRail [maxRails]keys
	if s.err == nil && !s.pinDevice(part, &byRail) {
		s.note(errDeregistered)
	}
	if s.err != nil || !s.hasRoomForOffer() {
		s.out.blocked = s.activity() + 1
		return 0
	}
	defer s.flush()
	return s.offerInPlace(part, &byRail)
}
