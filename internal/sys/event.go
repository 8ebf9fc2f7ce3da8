package sys

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"
)

// Event is an eventfd: a flag that a poll can wait for, across processes too.
type Event int

// NewEvent returns a lowered event.
func NewEvent() (Event, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return -1, fmt.Errorf("eventfd: %w", err)
	}
	return Event(fd), nil
}

// Raise makes the event readable.
func (e Event) Raise() {
	var one [8]byte
	binary.NativeEndian.PutUint64(one[:], 1)
	_, _ = unix.Write(int(e), one[:])
}

// Lower undoes every Raise so far.
func (e Event) Lower() {
	var count [8]byte
	_, _ = unix.Read(int(e), count[:])
}

// Close releases the event.
func (e Event) Close() { _ = unix.Close(int(e)) }
