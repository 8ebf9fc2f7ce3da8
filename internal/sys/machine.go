package sys

import (
	"bytes"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// BootID identifies the running kernel, and so the machine. It is empty if unknown.
var BootID = sync.OnceValue(func() string { return firstLine("/proc/sys/kernel/random/boot_id") })

// Namespace identifies this process's namespace of a kind, such as "net", on this machine.
func Namespace(kind string) string {
	name, _ := os.Readlink("/proc/self/ns/" + kind)
	return name
}

func firstLine(name string) string {
	text, _ := os.ReadFile(name)
	line, _, _ := strings.Cut(string(text), "\n")
	return line
}

// SuitsSingleCopy reports whether processes here may read each other's memory, and gain by it.
//
// On Intel's mesh a cache line passes between cores so slowly that one copy by the kernel is up to three times as fast as
// two copies through shared memory. On AMD's Zen 3 a single copy is half as fast at 32 KiB, and seldom faster at any
// size.
var SuitsSingleCopy = sync.OnceValue(func() bool {
	scope, err := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope")
	if err == nil && !bytes.HasPrefix(scope, []byte("0")) && os.Geteuid() != 0 {
		return false
	}
	return isIntel()
})

// TotalMemory returns the bytes of this machine's memory and swap space.
func TotalMemory() int {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // cannot fail
	return int(info.Totalram+info.Totalswap) * int(info.Unit)
}

// Uptime reads a clock that runs on while the process is stopped, and while the machine is suspended.
func Uptime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // cannot fail
	return time.Duration(now.Nano())
}
