package sys

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A goroutine in an ordinary system call keeps its P (the runtime's licence to run Go code) until the runtime's monitor
// notices, which can take 10 ms. A rank that is bound to one core has only one P, and would hear of no failure meanwhile.
// The runtime keeps these two linkable; see go.dev/issue/67401.

//go:linkname entersyscallblock runtime.entersyscallblock
func entersyscallblock()

//go:linkname exitsyscall runtime.exitsyscall
func exitsyscall()

// block makes a system call that is expected to sleep, and hands this thread's P on at once. A call that takes its
// timeout as the third argument passes it as third, and 0 as value. Any other passes value, and its timeout as fourth.
//
//go:nosplit
//go:norace
func block(trap uintptr, subject unsafe.Pointer, second, value uintptr, third, fourth *unix.Timespec) {
	entersyscallblock()
	_, _, _ = syscall.RawSyscall6(trap, uintptr(subject), second,
		value|uintptr(unsafe.Pointer(third)), uintptr(unsafe.Pointer(fourth)), 0, 0)
	exitsyscall()
}
