package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/memory"
)

const (
	minRing = 32 << 10
	maxRing = 512 << 10
	// spareSize is the stream's own slot, into which it fetches while the rank's other streams hold all the shared ones.
	spareSize = 16 << 10
)

// offer says where the receiver is to fetch the next bytes of the stream. It travels as it lies in memory.
type offer struct {
	after   uint64 // the position in the ring that these bytes follow
	address uint64
	length  uint64
	keys    [maxRails]uint32 // by rail
}

const (
	maxOffers = 64 // that the receiver has not finished with
	tableSize = maxOffers * 128
)

// table holds the offers of one direction. Offer number n has the entry n modulo maxOffers.
type table = [maxOffers]struct {
	offer
	_ [tableSize/maxOffers - unsafe.Sizeof(offer{})]byte
}

// Each write carries a notice as its immediate value, with one of these kinds in its top bits and a count in the rest.
// Data and offers are numbered together, since they may take different rails. Credit takes the first, and so stays in order.
const (
	dataNotice   = iota // the ring has more bytes, and the count is the write's number
	offerNotice         // the table has another offer, and the count is the write's number
	ringCredit          // the count is how much the peer has read of its ring
	offersCredit        // the count is how many offers the peer has finished with
	probeNotice         // the write only tests the rail

	countBits = 29
	countMask = 1<<countBits - 1
)

func noticeOf(kind uint32, count uint64) uint32 { return kind<<countBits | uint32(count&countMask) }

var errBadWrite = errors.New("the peer's write does not fit the state of the stream")

// Stream implements transport.Stream over one or more rails. If any fails, so does the stream.
type Stream struct {
	provider         *Provider
	rails            []*rail
	queuePairs       []*rail // the rails and their loopbacks
	grade, bestGrade int
	degraded         error // why some port is not among the rails
	reachesGPU       bool  // every rail has passed the test with the rank's GPU
	inPlace          bool  // registered host memory is used in place

	exposed *memory.Registered // the table and the ring that the peer writes
	private *memory.Registered // those that this end writes from, the spare slot and the sink
	slots   *slots
	sink    []byte // where flushes read to
	poller  int    // an epoll of the completion channels and the socket

	out    sender
	in     receiver
	copied uint64
	err    error
	hear   func(notice uint32, length int) error // onNotice, bound once so that a poll allocates nothing
}

// newStream returns a stream that has no rails yet. The speed is that of the rank's own ports together.
func (p *Provider) newStream(ringSize, gbps int) (_ *Stream, err error) {
	_, limited := p.System.MemlockLimit()
	s := &Stream{provider: p, poller: -1, inPlace: p.InPlace && !limited}
	s.hear = s.onNotice
	ringSize = 1 << (bits.Len(uint(min(max(ringSize, minRing), maxRing))) - 1)
	var errs [4]error
	s.slots, errs[0] = p.holdSlots(gbps)
	s.exposed, errs[1] = mapRegistered(tableSize + ringSize)
	s.private, errs[2] = mapRegistered(tableSize + ringSize + spareSize + 1)
	s.poller, errs[3] = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err := cmp.Or(errs[:]...); err != nil {
		s.Close()
		return nil, err
	}
	exposed, private := s.exposed.Bytes, s.private.Bytes
	s.in.table, s.in.ring = (*table)(unsafe.Pointer(&exposed[0])), exposed[tableSize:]
	s.out.table, s.out.ring = (*table)(unsafe.Pointer(&private[0])), private[tableSize:][:ringSize]
	s.in.spare, s.sink = private[tableSize+ringSize:][:spareSize], private[tableSize+ringSize+spareSize:]
	return s, nil
}

// adopt takes on the peer's ring. Both ends use the smaller of the two sizes.
func (s *Stream) adopt(remote uint64, ringSize int) {
	s.out.remote = remote
	ringSize = min(ringSize, len(s.in.ring))
	s.in.ring, s.out.ring = s.in.ring[:ringSize], s.out.ring[:ringSize]
}

// openRail returns a rail whose adapter has the stream's memory pinned. It is not yet one of the stream's.
func (s *Stream) openRail(port *Port, peer int, wake func()) (*rail, error) {
	var wrap func(*Operations) (*Operations, error)
	if s.provider.Wrap != nil {
		wrap = func(own *Operations) (*Operations, error) { return s.provider.Wrap(peer, port.rail, own) }
	}
	r, err := s.provider.newRail(port, wrap, wake)
	if err != nil {
		return nil, err
	}
	exposed, exposedErr := r.device.pin(s.exposed, s.exposed.Bytes, forPeersWrites)
	private, privateErr := r.device.pin(s.private, s.private.Bytes, accessLocalWrite)
	if err = cmp.Or(exposedErr, privateErr); err == nil {
		r.slotKeys, err = r.device.pin(s.slots.memory, s.slots.memory.Bytes, forReads)
	}
	if err == nil {
		err = s.Watch(r.descriptor())
	}
	if err != nil {
		r.close()
		return nil, err
	}
	r.own.Key, r.localKey = uint64(exposed.remote), private.local
	return r, nil
}

func (s *Stream) add(r *rail) {
	s.rails = append(s.rails, r)
	s.queuePairs = append(s.queuePairs, r)
}

// Rails implements transport.Stream.
func (s *Stream) Rails() (names []string) {
	for _, r := range s.rails {
		names = append(names, r.Name)
	}
	return names
}

// Grade implements transport.Stream.
func (s *Stream) Grade() (grade, best int) { return s.grade, s.bestGrade }

// Degraded implements transport.Stream.
func (s *Stream) Degraded() error { return s.degraded }

// Copied implements transport.Stream.
func (s *Stream) Copied() uint64 { return s.copied }

// Err implements transport.Stream.
func (s *Stream) Err() error { return s.err }

// note keeps the stream's first error.
func (s *Stream) note(err error) {
	if s.err == nil {
		s.err = err
	}
}

func (s *Stream) onNotice(notice uint32, length int) error {
	valid := true
	switch count := uint64(notice & countMask); notice >> countBits {
	case dataNotice, offerNotice:
		valid = s.in.takeWrite(count, arrival{notice>>countBits == offerNotice, length})
	case ringCredit:
		valid = s.out.takeRingCredit(count)
	case offersCredit:
		valid = s.takeOffersCredit(count)
	}
	if !valid {
		return errBadWrite
	}
	return nil
}

// reap empties the completion queues.
func (s *Stream) reap() {
	for _, r := range s.queuePairs {
		if s.err == nil {
			s.note(r.reap(s.hear))
		}
	}
}

// flush posts the writes that are staged.
func (s *Stream) flush() {
	for _, r := range s.rails {
		if s.err == nil {
			s.note(r.flush(false))
		}
	}
}

// leastLoaded returns the index of the rail that has carried the least for its speed, in one direction.
func (s *Stream) leastLoaded(direction int) (best int) {
	for i, r := range s.rails {
		if r.load[direction] < s.rails[best].load[direction] {
			best = i
		}
	}
	return best
}

// pinOnAll pins a buffer of registered memory with the adapters of all rails, and reports whether that has worked.
func (s *Stream) pinOnAll(m *memory.Registered, buffer []byte, byRail *[maxRails]keys) bool {
	for i, r := range s.rails {
		var err error
		if byRail[i], err = r.device.pin(m, buffer, forReads); err != nil {
			return false
		}
	}
	return true
}

// pinHost is pinOnAll for any host memory. It reports false if the buffer must be copied.
func (s *Stream) pinHost(buffer []byte, byRail *[maxRails]keys) bool {
	if !s.inPlace {
		return false
	}
	m := memory.Lookup(buffer)
	return m != nil && s.pinOnAll(m, buffer, byRail)
}

// pinDevice is pinOnAll for device memory.
func (s *Stream) pinDevice(buffer []byte, byRail *[maxRails]keys) bool {
	if !s.reachesGPU {
		return false
	}
	m := memory.Lookup(buffer)
	return m != nil && s.pinOnAll(m, buffer, byRail)
}

// ReachesDevice implements transport.Stream.
func (s *Stream) ReachesDevice(part []byte) bool { return s.pinDevice(part, new([maxRails]keys)) }

// HoldsBuffers implements transport.Stream.
func (s *Stream) HoldsBuffers() bool { return s.out.lastInPlace > s.out.finished || s.in.inPlace > 0 }

// IsBeingRead implements transport.Stream.
func (s *Stream) IsBeingRead() bool { return s.out.finished < s.out.offered }

// Stalled implements transport.Stream. It also looks at the ports, in case an event was lost.
func (s *Stream) Stalled() (stalled bool) {
	s.reap()
	for _, r := range s.rails {
		if r.completed >= r.lastProbe && r.hasRoom(1) {
			r.stage(cSend{opcode: rdmaWrite, remote: s.out.remote, rkey: uint32(r.theirs.Key)}, nil, 0)
			s.note(r.flush(true))
			r.lastProbe = r.posted
			continue
		}
		stalled = true
		if err := checkState(os.DirFS(r.dir)); err != nil {
			s.note(r.named(fmt.Errorf("its port %w", err)))
		}
	}
	return stalled
}

// Watch implements transport.Stream.
func (s *Stream) Watch(socket int) error {
	return unix.EpollCtl(s.poller, unix.EPOLL_CTL_ADD, socket, &unix.EpollEvent{Events: unix.EPOLLIN})
}

// Arm implements transport.Stream.
func (s *Stream) Arm(writing bool) (fd int, ready bool) {
	for _, r := range s.queuePairs {
		s.note(r.arm())
	}
	s.reap() // what came before that makes no event
	s.grant()
	return s.poller, s.err != nil || s.readable() || writing && s.writable()
}

// Close implements transport.Stream. Once it returns, no adapter touches anything for it.
func (s *Stream) Close() {
	for _, r := range s.queuePairs {
		r.close()
	}
	if s.poller >= 0 {
		_ = unix.Close(s.poller)
	}
	if s.slots != nil {
		s.returnSendSlots(s.out.offered)
		s.dropFetches()
		s.slots.release()
	}
	unmapRegistered(s.exposed)
	unmapRegistered(s.private)
	*s = Stream{poller: -1, copied: s.copied, err: errors.New("closed")}
}
