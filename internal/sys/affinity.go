package sys

import (
	"math/big"
	"os"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// moving keeps Affinity from seeing the mask that move has narrowed for a moment. Each move holds it for reading, so that
// many can run at once, and Affinity holds it for writing.
var moving sync.RWMutex

// Affinity returns the cores that this process may run on, one bit each.
func Affinity() *big.Int {
	moving.Lock()
	defer moving.Unlock()
	var set unix.CPUSet
	cores := new(big.Int)
	if unix.SchedGetaffinity(os.Getpid(), &set) != nil {
		return cores.Sub(cores.SetBit(cores, runtime.NumCPU(), 1), big.NewInt(1))
	}
	for core, left := 0, set.Count(); left > 0; core++ {
		if set.IsSet(core) {
			cores.SetBit(cores, core, 1)
			left--
		}
	}
	return cores
}

// Core returns the core that this thread is on, or -1.
func Core() int {
	var core uint32
	if _, _, errno := unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&core)), 0, 0); errno != 0 {
		return -1
	}
	return int(core)
}

// LeaveCore moves this thread to another of the cores that it may use. The thread's affinity stays as it was.
func LeaveCore() {
	if core := Core(); core >= 0 {
		move(func(to *unix.CPUSet) { to.Clear(core) })
	}
}

// MoveTo moves this thread to a core, if it may use that core. The thread's affinity stays as it was.
func MoveTo(core int) {
	move(func(to *unix.CPUSet) {
		allowed := to.IsSet(core)
		to.Zero()
		if allowed {
			to.Set(core)
		}
	})
}

// move makes the kernel migrate this thread, by narrowing its affinity, opening it wide and restoring it. So the thread
// does not stay bound, and never ends on a core outside those that it was started on. A change of affinity from outside
// at that very moment can be lost, which is why ranks should be bound when they are launched.
func move(narrow func(*unix.CPUSet)) {
	moving.RLock()
	defer moving.RUnlock()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return
	}
	to := allowed
	narrow(&to)
	if unix.SchedSetaffinity(0, &to) != nil {
		return
	}
	var now unix.CPUSet
	if unix.SchedGetaffinity(0, &now) == nil && now != to {
		return // someone bound the thread while it waited for its new core
	}
	// The kernel remembers the mask that was asked for, and not the one that it granted. Asking for all cores therefore
	// lets the thread follow a cpuset that grows. If that gives it more than it had, it was bound, and gets its old mask.
	var all unix.CPUSet
	all.Fill()
	if unix.SchedSetaffinity(0, &all) != nil || unix.SchedGetaffinity(0, &all) != nil || all != allowed {
		_ = unix.SchedSetaffinity(0, &allowed) // it was valid a moment ago
	}
}
