package verbs

import (
	"errors"
	"slices"

	"github.com/tutti-ccl/tutti/internal/transport"
)

const (
	// maxFetch is the size of one read. Many of them are in flight, and each that lands shows that the path is alive.
	maxFetch = 256 << 10
	// minFetch keeps the reads worth their work requests when an offer is striped over many rails.
	minFetch = 32 << 10
)

// receiver is the receiving half of a stream. Its positions and counts only rise.
type receiver struct {
	table *table
	ring  []byte
	spare []byte

	writes uint64             // the numbered writes that have been taken, in order
	early  map[uint64]arrival // those that have overtaken one on another rail, by number

	arrived, read, granted uint64 // bytes in the ring; granted is what the peer knows of read

	// The offers that have come, that all reads have been posted for, that have been read whole, and that the peer knows have.
	offers, fetched, finished, credited uint64
	fetchedBytes                        int // of the next offer

	fetches   []fetch // oldest first
	ahead     int     // the bytes in them
	inPlace   int     // how many of them write the caller's memory
	held      int     // how many of them have a shared slot
	spareUsed bool
}

// fetch is a read of a part of an offer, which the caller has not yet been given whole.
type fetch struct {
	reads
	into      []byte // what is left to give
	slot      []byte // the shared slot or the spare one that into lies in; nil if the read is in place
	endsOffer bool
}

// arrival is one of the peer's numbered writes.
type arrival struct {
	isOffer bool
	length  int
}

// takeWrite takes a write if it is the next, and those that have waited for it. It reports whether they are valid.
func (in *receiver) takeWrite(number uint64, a arrival) bool {
	if number != in.writes&countMask {
		if in.early == nil {
			in.early = make(map[uint64]arrival)
		}
		in.early[number] = a
		return len(in.early) <= len(in.ring)+maxOffers
	}
	for next := true; next; a, next = in.takeEarly() {
		in.writes++
		if a.isOffer && !in.takeOffer() || !a.isOffer && !in.takeData(a.length) {
			return false
		}
	}
	return true
}

func (in *receiver) takeEarly() (arrival, bool) {
	a, found := in.early[in.writes&countMask]
	delete(in.early, in.writes&countMask)
	return a, found
}

func (in *receiver) takeData(length int) bool {
	in.arrived += uint64(length)
	return in.arrived-in.granted <= uint64(len(in.ring))
}

func (in *receiver) takeOffer() bool {
	entry := in.offer(in.offers)
	in.offers++
	return in.offers-in.credited <= maxOffers && entry.after == in.arrived && entry.length-1 < transport.MaxStreamPayload
}

func (in *receiver) offer(number uint64) *offer { return &in.table[number%maxOffers].offer }

// isDue reports whether an offer has come, and no bytes of the ring lie before it.
func (in *receiver) isDue(number uint64) bool {
	return number < in.offers && in.offer(number).after == in.read
}

func (s *Stream) readable() bool {
	in := &s.in
	switch {
	case len(in.fetches) > 0:
		return s.hasLanded(&in.fetches[0].reads)
	case in.isDue(in.finished):
		return s.chooseRail() >= 0
	}
	return in.read < in.arrived
}

// Read implements transport.Stream. One call gives either bytes of the ring or offered ones. So a call that begins at
// an offer has the buffer that the offer is meant for, and not one for the frame's header.
func (s *Stream) Read(parts [][]byte) (read int) {
	if s.startRead() {
		read = s.readOffers(parts, false)
	} else {
		read = s.readRing(parts)
	}
	s.grant()
	return read
}

// ReadMirrored implements transport.Stream.
func (s *Stream) ReadMirrored(host, device []byte) (read int, onDevice bool) {
	switch in := &s.in; {
	case !s.startRead():
		read = s.readRing([][]byte{host})
	case len(in.fetches) == 0 || in.fetches[0].slot == nil:
		read, onDevice = s.readOffers([][]byte{device}, true), true
	case s.hasLanded(&in.fetches[0].reads): // the offer began with the frame's header, and so was fetched into a slot
		read = s.give(&in.fetches[0], host)
	}
	s.grant()
	return read, onDevice
}

// startRead looks for news unless the ring has bytes, and reports whether the next bytes are offered ones.
func (s *Stream) startRead() (offered bool) {
	in := &s.in
	if in.read == in.arrived || in.isDue(in.finished) {
		s.reap()
	}
	return in.isDue(in.finished)
}

// readRing copies from the ring, up to the next offer.
func (s *Stream) readRing(parts [][]byte) (read int) {
	in := &s.in
	end := in.arrived
	if in.finished < in.offers {
		end = in.offer(in.finished).after
	}
	for _, part := range parts {
		for len(part) > 0 && in.read < end {
			ready := in.ring[int(in.read)&(len(in.ring)-1):]
			n := copy(part, ready[:min(uint64(len(ready)), end-in.read)])
			part = part[n:]
			in.read += uint64(n)
			read += n
		}
	}
	s.copied += uint64(read)
	return read
}

// readOffers gives what has landed of the offers that are due, and keeps reads in flight for the rest.
func (s *Stream) readOffers(parts [][]byte, onDevice bool) (read int) {
	in := &s.in
	dst := parts[0]
	for len(in.fetches) > 0 && len(parts) > 0 && s.err == nil && s.hasLanded(&in.fetches[0].reads) {
		n := s.give(&in.fetches[0], parts[0])
		parts = skip(parts, n)
		read += n
		if read > maxFetch && in.held > 0 { // the adapters should not wait for more copies
			break
		}
	}
	s.fetchAhead(dst[min(read, len(dst)):], onDevice)
	return read
}

// give moves the oldest fetch, which has landed, to the start of dst as far as that goes.
func (s *Stream) give(f *fetch, dst []byte) (n int) {
	switch {
	case f.slot != nil:
		n = copy(dst, f.into)
		s.copied += uint64(n)
	case len(dst) >= len(f.into) && addressOf(&dst[0]) == addressOf(&f.into[0]):
		n = len(f.into)
	default:
		s.note(errors.New("a read changed its buffer"))
	}
	f.into = f.into[n:]
	s.in.ahead -= n
	if len(f.into) == 0 {
		if f.endsOffer {
			s.in.finished++
		}
		s.dropOldestFetch()
	}
	return n
}

func (s *Stream) dropOldestFetch() {
	in := &s.in
	switch slot := in.fetches[0].slot; len(slot) {
	case 0:
		in.inPlace--
	case spareSize:
		in.spareUsed = false
	default:
		in.held--
		s.slots.receiving.put(slot)
	}
	in.fetches = slices.Delete(in.fetches, 0, 1)
}

func (s *Stream) dropFetches() {
	for len(s.in.fetches) > 0 {
		s.dropOldestFetch()
	}
}

// fetchAhead posts reads for the offers that are due, as far as there is room for their bytes.
// They go straight to dst, which is where the bytes of the oldest fetch belong, if that is registered.
func (s *Stream) fetchAhead(dst []byte, onDevice bool) {
	in := &s.in
	mayFetch := func() bool { return s.err == nil && in.isDue(in.fetched) }
	if len(dst) == 0 || !mayFetch() {
		return
	}
	var byRail [maxRails]keys
	if onDevice && !s.pinDevice(dst, &byRail) {
		s.note(errDeregistered)
	}
	inPlace := onDevice || s.pinHost(dst, &byRail)
	for mayFetch() {
		i := s.chooseRail()
		if i < 0 || inPlace && in.ahead >= len(dst) {
			return
		}
		var f fetch
		r, key := s.rails[i], byRail[i]
		if inPlace {
			f.into = dst[in.ahead:]
		} else {
			f.slot, key = s.takeSlot(r)
			f.into = f.slot
		}
		if f.into == nil {
			return
		}
		if onDevice && s.provider.GPU().NeedsFlush {
			f.flushAt, f.flushKey = uint64(addressOf(&f.into[0])), key.remote
		}
		s.post(f, i, key.local)
	}
}

// takeSlot returns a slot to fetch into and its keys on a rail, or nil if the stream must wait for one of its own fetches.
func (s *Stream) takeSlot(r *rail) ([]byte, keys) {
	in := &s.in
	if slot := s.slots.receiving.take(in.held); slot != nil {
		in.held++
		return slot, r.slotKeys
	}
	if in.held > 0 || in.spareUsed {
		return nil, keys{}
	}
	in.spareUsed = true
	return in.spare, keys{local: r.localKey}
}

// post starts a fetch of the next offered bytes on a rail, and cuts it to size.
func (s *Stream) post(f fetch, rail int, localKey uint32) {
	in, r := &s.in, s.rails[rail]
	offered := in.offer(in.fetched)
	share := min(max((int(offered.length)+len(s.rails)-1)/len(s.rails), minFetch), maxFetch)
	f.into = f.into[:min(len(f.into), share, int(offered.length)-in.fetchedBytes)]
	r.stageRead(f.into, localKey, offered.address+uint64(in.fetchedBytes), offered.keys[rail])
	s.note(r.flush(true))
	r.addLoad(incoming, len(f.into))
	f.rail, f.ticket = r, r.posted

	in.ahead += len(f.into)
	in.fetchedBytes += len(f.into)
	f.endsOffer = in.fetchedBytes == int(offered.length)
	if f.endsOffer {
		in.fetched++
		in.fetchedBytes = 0
	}
	if f.slot == nil {
		in.inPlace++
	}
	in.fetches = append(in.fetches, f)
}

// chooseRail returns the index of the rail that has carried the least for its speed, or -1 if that has no room for a read.
func (s *Stream) chooseRail() int {
	best := s.leastLoaded(incoming)
	if !s.rails[best].hasRoomForReads(1) {
		return -1
	}
	return best
}

// grant returns credit to the peer: for each finished offer, and for the ring once a quarter of that has been read.
func (s *Stream) grant() {
	in := &s.in
	if s.err != nil {
		return
	}
	r := s.rails[0]
	if in.credited < in.finished && r.hasRoom(1) {
		in.credited = in.finished
		r.stageWrite(nil, s.out.remote, noticeOf(offersCredit, in.credited))
	}
	if in.read-in.granted >= uint64(len(in.ring)/4) && r.hasRoom(1) {
		in.granted = in.read
		r.stageWrite(nil, s.out.remote, noticeOf(ringCredit, in.granted))
	}
	s.flush()
}
