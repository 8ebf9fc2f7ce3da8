package sys

import (
	"math/big"
	"os"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// moving is shared by threads that have narrowed their affinity for a moment, which Affinity must not see.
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

// LeaveCore moves this thread to another of the cores that it may use, and binds it to none.
func LeaveCore() {
	if core := Core(); core >= 0 {
		move(func(to *unix.CPUSet) { to.Clear(core) })
	}
}

// MoveTo moves this thread to a core, if it may use it, and binds it to none.
func MoveTo(core int) {
	move(func(to *unix.CPUSet) {
		allowed := to.IsSet(core)
		if to.Zero(); allowed {
			to.Set(core)
		}
	})
}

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
	if narrow(&to); unix.SchedSetaffinity(0, &to) != nil {
		return
	}
	var now unix.CPUSet
	if unix.SchedGetaffinity(0, &now) == nil && now != to {
		return // someone bound the thread while it waited for its new core
	}
	// The kernel remembers what was asked for. So ask for all, unless the thread had fewer, to follow a cpuset that grows.
	var all unix.CPUSet
	if all.Fill(); unix.SchedSetaffinity(0, &all) != nil || unix.SchedGetaffinity(0, &all) != nil || all != allowed {
		_ = unix.SchedSetaffinity(0, &allowed) // it was valid a moment ago
	}
}
