package progress

import (
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/sys"
)

// System is all that this package takes from the machine. [OS] is the real one.
type System interface {
	Clock
	Scheduler
	CPUs
	Poller
}

// Clock tells the time and runs timers.
type Clock interface {
	Now() time.Time
	// AfterFunc calls f on a goroutine of its own once the delay has passed.
	AfterFunc(delay time.Duration, f func()) Timer
}

// Timer is the part of [time.Timer] that a Clock must provide.
type Timer interface {
	Reset(delay time.Duration) bool
	Stop() bool
}

// Scheduler provides the ways to pause a goroutine, and to start, block and wake one.
type Scheduler interface {
	// Relax tells the processor that the caller is spinning.
	Relax()
	// Yield offers the CPU to other threads and processes, which Gosched does not.
	Yield()
	// Gosched offers the thread to other goroutines.
	Gosched()

	Go(f func())
	NewMutex() Mutex
	NewSignal() Signal
}

// Mutex has the methods of [sync.Mutex].
type Mutex interface {
	sync.Locker
	TryLock() bool
}

// Signal is a flag that one goroutine waits for. Raising it twice is the same as raising it once.
type Signal interface {
	Raise()
	// Wait blocks until the flag is raised, and lowers it.
	Wait()
}

// CPUs moves the calling thread among the CPUs that it may use. A move leaves the thread bound to none.
type CPUs interface {
	CurrentCPU() int
	MoveToCPU(cpu int)
	LeaveCPU()
}

// Poller shows which descriptors are ready.
type Poller interface {
	// Poll fills in which of fds are ready, without waiting.
	Poll(fds []unix.PollFd)
	// NewWatch returns a Watch that calls ready, on another goroutine. That function must not block for long.
	NewWatch(ready func()) Watch
}

// Watch waits for descriptors to be ready, with no goroutine or timer of its own. One goroutine at a time may use it.
type Watch interface {
	// Arm asks for a call when any of fds is ready, or is so already. Each makes one call at most, and negative ones
	// are left out. If they cannot all be watched, it reports false and watches none.
	Arm(fds []unix.PollFd) bool
	// Disarm undoes Arm. A call that was on its way may still come.
	Disarm()
	Close()
}

// OS is the [System] of the operating system and the Go runtime.
type OS struct{}

// Now implements [Clock].
func (OS) Now() time.Time { return time.Now() }

// AfterFunc implements [Clock].
func (OS) AfterFunc(delay time.Duration, f func()) Timer { return time.AfterFunc(delay, f) }

// Relax implements [Scheduler].
func (OS) Relax() { sys.Relax() }

// Yield implements [Scheduler].
func (OS) Yield() { sys.Yield() }

// Gosched implements [Scheduler].
func (OS) Gosched() { runtime.Gosched() }

// Go implements [Scheduler].
func (OS) Go(f func()) { go f() }

// NewMutex implements [Scheduler].
func (OS) NewMutex() Mutex { return new(sync.Mutex) }

// NewSignal implements [Scheduler].
func (OS) NewSignal() Signal { return make(channelSignal, 1) }

// CurrentCPU implements [CPUs].
func (OS) CurrentCPU() int { return sys.Core() }

// MoveToCPU implements [CPUs].
func (OS) MoveToCPU(cpu int) { sys.MoveTo(cpu) }

// LeaveCPU implements [CPUs].
func (OS) LeaveCPU() { sys.LeaveCore() }

// Poll implements [Poller].
func (OS) Poll(fds []unix.PollFd) { sys.Poll(fds, 0) }

// NewWatch implements [Poller].
func (OS) NewWatch(ready func()) Watch { return processEpoll.newWatch(ready) }

type channelSignal chan struct{}

func (s channelSignal) Wait() { <-s }

func (s channelSignal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}
