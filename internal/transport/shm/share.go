package shm

import (
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/sys"
)

// fdBatch is the number of descriptors in one message. The kernel allows 253,
// and counts those in flight against a limit, so each batch is confirmed.
const fdBatch = 32

// Descriptors are the file descriptors that a process needs to map a segment: the memfd, and then
// the ranks' eventfds if they have any.
type Descriptors []int

// Create makes a segment for that many ranks. Sockets says whether they will also wait for sockets.
func Create(ranks int, sockets bool) (Descriptors, error) {
	return createSized(Size(ranks), ranks, sockets)
}

// CreatePair makes a segment with larger rings, for two ranks that use nothing else and also wait for sockets.
func CreatePair() (Descriptors, error) { return createSized(sizeWith(2, pairRing), 2, true) }

func createSized(size, ranks int, sockets bool) (Descriptors, error) {
	memory, err := sys.NewMemory(size)
	if err != nil {
		return nil, err
	}
	d := Descriptors{memory}
	for len(d) < descriptorCount(ranks, sockets) {
		event, err := sys.NewEvent()
		if err != nil {
			d.Close()
			return nil, err
		}
		d = append(d, int(event))
	}
	return d, nil
}

func descriptorCount(ranks int, sockets bool) int {
	if sockets {
		return 1 + ranks
	}
	return 1
}

// Send passes the descriptors to a process that calls Receive.
func (d Descriptors) Send(conn *net.UnixConn) error {
	var token [1]byte
	for batch := range slices.Chunk(d, fdBatch) {
		if _, _, err := conn.WriteMsgUnix(token[:], unix.UnixRights(batch...), nil); err != nil {
			return err
		}
		if _, err := io.ReadFull(conn, token[:]); err != nil {
			return err
		}
	}
	return nil
}

// Receive takes the descriptors that Create made from the same arguments.
func Receive(conn *net.UnixConn, ranks int, sockets bool) (Descriptors, error) {
	var d Descriptors
	for want := descriptorCount(ranks, sockets); len(d) < want; {
		batch, err := receiveBatch(conn)
		d = append(d, batch...)
		if err == nil && (len(batch) == 0 || len(d) > want) {
			err = fmt.Errorf("got %d descriptors, want %d", len(d), want)
		}
		if err != nil {
			d.Close()
			return nil, fmt.Errorf("receive shared memory: %w", err)
		}
	}
	return d, nil
}

func receiveBatch(conn *net.UnixConn) ([]int, error) {
	var token [1]byte
	control := make([]byte, unix.CmsgSpace(4*fdBatch))
	_, size, flags, _, err := conn.ReadMsgUnix(token[:], control)
	if err != nil {
		return nil, err
	}
	fds := DescriptorsIn(control[:size])
	if flags&unix.MSG_CTRUNC != 0 {
		return fds, errors.New("too many open files")
	}
	_, err = conn.Write(token[:])
	return fds, err
}

// DescriptorsIn returns the file descriptors that came with a message on a Unix socket.
func DescriptorsIn(control []byte) (d Descriptors) {
	if messages, _ := unix.ParseSocketControlMessage(control); len(messages) == 1 {
		d, _ = unix.ParseUnixRights(&messages[0])
	}
	return d
}

// Map returns one rank's view of the segment. The descriptors stay the caller's.
func (d Descriptors) Map(ranks, self int) (*Segment, error) { return d.view(Size(ranks), ranks, self) }

// MapPair is Map for what CreatePair made.
func (d Descriptors) MapPair(self int) (*Segment, error) {
	return d.view(sizeWith(2, pairRing), 2, self)
}

func (d Descriptors) view(size, ranks, self int) (*Segment, error) {
	var events []sys.Event
	for _, fd := range d[1:] {
		event, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			closeEvents(events)
			return nil, fmt.Errorf("duplicate event: %w", err)
		}
		events = append(events, sys.Event(event))
	}
	memory, err := sys.MapMemory(d[0], size)
	if err != nil {
		closeEvents(events)
		return nil, err
	}
	s := View(memory, ranks, self, events)
	s.mapped = true
	return s, nil
}

// Close closes the descriptors.
func (d Descriptors) Close() {
	for _, fd := range d {
		_ = unix.Close(fd)
	}
}
