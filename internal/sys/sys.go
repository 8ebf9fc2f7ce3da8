// Package sys wraps the Linux facilities that Go's standard library leaves out.
package sys

import (
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	futexWait = 0
	futexWake = 1
)

// FutexWait sleeps while word holds value, for at most limit. It may return
// early. The word may be shared with other processes.
func FutexWait(word *atomic.Uint32, value uint32, limit time.Duration) {
	timeout := unix.NsecToTimespec(int64(limit))
	block(unix.SYS_FUTEX, unsafe.Pointer(word), futexWait, uintptr(value), nil, &timeout)
}

// FutexWake wakes a thread that sleeps on word.
func FutexWake(word *atomic.Uint32) {
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWake, 1)
}

// Uptime reads a clock that runs on while the process is stopped, and while the machine is suspended.
func Uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // cannot fail
	return time.Duration(now.Nano())
}

// Yield offers the core to other processes, which runtime.Gosched does not.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// Relax tells the processor that the caller is spinning.
func Relax()

// Reserve starts to take memory from the caches of other cores, for a write that is to come.
//
//go:noescape
func Reserve(at unsafe.Pointer, size int)

// Poll waits for at most limit until one of fds is ready. It may return early.
func Poll(fds []unix.PollFd, limit time.Duration) {
	timeout := unix.NsecToTimespec(int64(limit))
	if limit > 0 {
		block(unix.SYS_PPOLL, unsafe.Pointer(unsafe.SliceData(fds)), uintptr(len(fds)), 0, &timeout, nil)
	} else {
		_, _ = unix.Ppoll(fds, &timeout, nil)
	}
}

// Detach returns a duplicate of a socket's descriptor. That leaves Go's poller behind, which would wake a thread for every packet.
func Detach(socket syscall.Conn) (fd int, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return -1, err
	}
	if controlErr := raw.Control(func(own uintptr) { fd, err = unix.FcntlInt(own, unix.F_DUPFD_CLOEXEC, 0) }); controlErr != nil {
		return -1, controlErr
	}
	if err != nil {
		return -1, fmt.Errorf("duplicate socket: %w", err)
	}
	return fd, nil
}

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
