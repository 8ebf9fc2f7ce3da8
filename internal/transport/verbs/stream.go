package verbs

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

const (
	// creditMark in an immediate value says that the rest is how much the peer has read, and not a place in the ring.
	creditMark = 1 << 31
	// A write up to this size is not worth spreading, and takes the first rail.
	maxUnstriped = 4 << 10
)

var errBadWrite = errors.New("the peer wrote outside the free part of the ring")

// Stream implements transport.Stream over one or more rails. If any fails, so does the stream.
type Stream struct {
	rails              []*rail
	degraded           error // why some port is not among the rails
	memory             []byte
	incoming, outgoing []byte // rings, whose size is a power of two
	remote             uint64 // the address of the peer's incoming ring
	poller             int    // an epoll of the rails' channels and the socket
	err                error

	// Positions in the two directions, which only rise.
	sent, taken            uint64                  // taken by the peer
	arrived, read, granted uint64                  // granted is what the peer knows of read
	outOfOrder             []span                  // writes that have overtaken one on another rail
	arrive                 func(uint32, int) error // onArrival, bound once so that a poll allocates nothing
}

type span struct{ start, end uint64 }

// Degraded implements transport.Stream.
func (s *Stream) Degraded() error { return s.degraded }

// Rails implements transport.Stream.
func (s *Stream) Rails() (names []string) {
	for _, r := range s.rails {
		names = append(names, r.Name)
	}
	return names
}

func (s *Stream) size() uint64 { return uint64(len(s.incoming)) }

// note keeps the stream's first error.
func (s *Stream) note(err error) {
	if s.err == nil {
		s.err = err
	}
}

func (s *Stream) onArrival(immediate uint32, length int) error {
	if immediate&creditMark != 0 {
		// A credit that is older than the last, and came on a slower rail, seems far ahead and is ignored.
		if more := uint64(immediate-uint32(s.taken)) % creditMark; more <= s.sent-s.taken {
			s.taken += more
		}
		return nil
	}
	start := s.arrived + (uint64(immediate)-s.arrived)%s.size()
	if start+uint64(length) > s.granted+s.size() || int(immediate)+length > len(s.incoming) {
		return errBadWrite
	}
	s.outOfOrder = append(s.outOfOrder, span{start, start + uint64(length)})
	for i := 0; i < len(s.outOfOrder); i++ {
		if s.outOfOrder[i].start == s.arrived {
			s.arrived = s.outOfOrder[i].end
			s.outOfOrder = slices.Delete(s.outOfOrder, i, i+1)
			i = -1 // an earlier entry may follow this one
		}
	}
	return nil
}

func (s *Stream) reap() {
	for _, r := range s.rails {
		if s.err == nil {
			s.note(r.reap(s.arrive))
		}
	}
}

func (s *Stream) flush() {
	for _, r := range s.rails {
		if s.err == nil {
			s.note(r.flush(false))
		}
	}
}

// choose returns the rail that would finish a write first, or nil if that has no room.
func (s *Stream) choose(size int) *rail {
	cost := func(r *rail) uint64 { return uint64(size) << 10 / uint64(min(r.own.Gbps, r.theirs.Gbps)) }
	best := s.rails[0]
	for _, r := range s.rails[1:] {
		if size > maxUnstriped && r.load+cost(r) < best.load+cost(best) {
			best = r
		}
	}
	if !best.hasRoom() {
		return nil
	}
	if size > maxUnstriped {
		best.load += cost(best)
	}
	return best
}

func (s *Stream) room() int { return int(s.size() - (s.sent - s.taken)) }

func (s *Stream) writable() bool {
	return s.room() > 0 && !slices.ContainsFunc(s.rails, func(r *rail) bool { return !r.hasRoom() })
}

// Write implements transport.Stream.
func (s *Stream) Write(parts [][]byte) (written int) {
	left := 0
	for _, part := range parts {
		left += len(part)
	}
	if s.room() < left || !s.writable() {
		s.reap()
	}
	// With four writes to a ring, each end copies while the adapters work.
	longest := len(s.outgoing) / max(4, len(s.rails))
	for left > 0 && s.room() > 0 && s.err == nil {
		offset := s.sent % s.size()
		segment := s.outgoing[offset:]
		segment = segment[:min(len(segment), left, s.room(), longest)]
		r := s.choose(len(segment))
		if r == nil {
			break
		}
		for filled := 0; filled < len(segment); {
			n := copy(segment[filled:], parts[0])
			filled += n
			parts[0] = parts[0][n:]
			if len(parts[0]) == 0 {
				parts = parts[1:]
			}
		}
		r.stage(segment, s.remote+offset, uint32(offset))
		s.sent += uint64(len(segment))
		left -= len(segment)
		written += len(segment)
		if len(segment) == longest && left > maxUnstriped { // the adapter should not wait for the next copy
			s.flush()
			s.reap()
		}
	}
	s.flush()
	return written
}

// Read implements transport.Stream.
func (s *Stream) Read(parts [][]byte) (read int) {
	if s.read == s.arrived {
		s.reap()
	}
	for _, part := range parts {
		for len(part) > 0 && s.read < s.arrived {
			ready := s.incoming[s.read%s.size():]
			n := copy(part, ready[:min(uint64(len(ready)), s.arrived-s.read)])
			part = part[n:]
			s.read += uint64(n)
			read += n
		}
	}
	s.grant()
	return read
}

// grant returns credit to the peer, once a quarter of the ring has been read.
func (s *Stream) grant() {
	if r := s.rails[0]; s.read-s.granted >= s.size()/4 && r.hasRoom() && s.err == nil {
		s.granted = s.read
		r.stage(nil, s.remote, creditMark|uint32(s.read))
		s.flush()
	}
}

// Err implements transport.Stream.
func (s *Stream) Err() error { return s.err }

// Watch implements transport.Stream.
func (s *Stream) Watch(socket int) error {
	return unix.EpollCtl(s.poller, unix.EPOLL_CTL_ADD, socket, &unix.EpollEvent{Events: unix.EPOLLIN})
}

// Arm implements transport.Stream.
func (s *Stream) Arm(writing bool) (fd int, ready bool) {
	for _, r := range s.rails {
		s.note(r.arm())
	}
	s.reap() // what came before that makes no event
	s.grant()
	return s.poller, s.err != nil || s.read < s.arrived || writing && s.writable()
}

// Close implements transport.Stream. Once it returns, no adapter writes the ring.
func (s *Stream) Close() {
	for _, r := range s.rails {
		r.close()
	}
	if s.poller >= 0 {
		_ = unix.Close(s.poller)
	}
	if s.memory != nil {
		_ = unix.Munmap(s.memory)
	}
	*s = Stream{poller: -1, err: errors.New("closed")}
}

func newStream(ringSize int) (s *Stream, err error) {
	s = &Stream{poller: -1}
	s.arrive = s.onArrival
	s.memory, err = unix.Mmap(-1, 0, 2*ringSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("map the rings: %w", err)
	}
	// After a fork, a write would move this process off the pages that the adapter knows.
	err = unix.Madvise(s.memory, unix.MADV_DONTFORK)
	s.incoming, s.outgoing = s.memory[:ringSize], s.memory[ringSize:]
	if err == nil {
		s.poller, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}
