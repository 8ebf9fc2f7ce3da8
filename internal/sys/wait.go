package sys

import (
	"sync/atomic"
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

// Yield offers the core to other processes, which runtime.Gosched does not.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// Poll waits for at most limit until one of fds is ready. It may return early.
func Poll(fds []unix.PollFd, limit time.Duration) {
	timeout := unix.NsecToTimespec(int64(limit))
	if limit > 0 {
		block(unix.SYS_PPOLL, unsafe.Pointer(unsafe.SliceData(fds)), uintptr(len(fds)), 0, &timeout, nil)
	} else {
		_, _ = unix.Ppoll(fds, &timeout, nil)
	}
}
