package progress

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/transport"
)

// Work is what a [Thread] drives. Only the progress thread calls its methods, and none of them may block for long.
type Work interface {
	// Idle reports whether nothing is in progress, so that no goroutine need drive.
	Idle() bool

	// Pass makes one bounded pass over all the work, and reports whether any of it moved.
	Pass() bool

	// Stalled is called once for each wait that has gone on long enough to sleep.
	Stalled(idleSince time.Time)

	// Awaited returns the one rank of the host whose news could move the work, or [transport.Anyone].
	Awaited() int

	// LastPass is the Pass before a sleep. It must leave nothing behind that neither the doorbell nor a socket would show.
	LastPass() bool

	// Review looks at deadlines and failures, and returns how long it is safe to sleep. It is called before each
	// sleep, and now and then while the work moves. In that case idleSince is zero.
	Review(idleSince time.Time) time.Duration

	// Sockets returns the descriptors whose readiness should end a sleep.
	Sockets() []unix.PollFd
}

// Thread is the role of progress thread, which belongs to whichever goroutine holds the progress lock.
//
// A blocking call takes the lock and drives the work on its own goroutine, because a hand-off to another goroutine and
// back costs some 12 µs. A background goroutine drives when there is work and no caller.
type Thread struct {
	lock    Mutex // the progress lock
	mailbox Mailbox

	system   System
	policy   Policy
	doorbell transport.Doorbell
	work     Work

	wake     Signal      // asks the background goroutine to try the lock
	stopping atomic.Bool // written by Stop
	stopped  Signal

	// The rest belongs to the progress thread.
	yieldsToGo  bool          // another goroutine may be waiting for this thread
	pollsDevice bool          // see PollDevice
	yieldTime   time.Duration // how long a wait yields before it sleeps
	placement   placement
}

// Start readies a zero Thread and starts its background goroutine. Stop and then Seal undo it.
func (t *Thread) Start(system System, policy Policy, doorbell transport.Doorbell, work Work) {
	t.system = system
	t.policy = policy
	t.doorbell = doorbell
	t.work = work
	t.yieldTime = policy.MinYield
	t.lock = system.NewMutex()
	t.wake = system.NewSignal()
	t.stopped = system.NewSignal()
	t.mailbox.Init(system)
	t.mailbox.SetDoorbell(doorbell)
	if policy.Preferred != nil {
		processPreference.add(policy.Preferred)
	}
	system.Go(t.background)
}

func (t *Thread) background() {
	defer t.stopped.Raise()
	for {
		t.wake.Wait()
		if t.stopping.Load() {
			return
		}
		if t.TryAcquire() {
			t.yieldsToGo = true
			t.mailbox.Drain()
			t.Drive(t.work.Idle)
			t.Release(t.work.Idle())
		}
	}
}

// Post has the progress thread run a command soon. It reports false if the mailbox is sealed.
func (t *Thread) Post(c Command) bool { return t.post(c, sealed, true) }

// Submit is Post for a command that brings new work. It reports false once Stop has been called.
func (t *Thread) Submit(c Command) bool { return t.post(c, closed, true) }

func (t *Thread) post(c Command, refusedFrom stage, ring bool) bool {
	if !t.mailbox.add(c, refusedFrom, ring) {
		return false
	}
	t.wake.Raise()
	return true
}

// TryAcquire makes the caller the progress thread, unless another goroutine is.
func (t *Thread) TryAcquire() bool { return t.lock.TryLock() }

// Release gives up the progress lock. Unless the work is idle, the background goroutine takes it over.
func (t *Thread) Release(idle bool) {
	t.yieldsToGo = false
	t.lock.Unlock()
	// The mailbox is read after the unlock: a command that came just before it woke the background goroutine in vain.
	if !idle || t.mailbox.Pending() {
		t.wake.Raise()
	}
}

// HasCommands reports whether a command is waiting.
func (t *Thread) HasCommands() bool { return t.mailbox.Pending() }

// RunCommands runs the commands that are waiting, if any are. Only the progress thread may call it.
func (t *Thread) RunCommands() {
	if t.mailbox.Pending() {
		t.mailbox.Drain()
	}
}

// WokeGoroutine notes that the progress thread has made another goroutine runnable. The Go runtime queues that
// goroutine behind this one, so the waits that follow make way for it.
func (t *Thread) WokeGoroutine() { t.yieldsToGo = true }

// passesPerReview is how often work that keeps moving is reviewed. A review reads the clock and polls contexts.
const passesPerReview = 256

// Drive runs commands and passes over the work until done, and waits by the policy while nothing moves.
// Only the progress thread may call it.
func (t *Thread) Drive(done func() bool) {
	var idlePasses int
	var idleSince time.Time
	for pass := 1; !done(); pass++ {
		t.RunCommands()
		if t.work.Pass() {
			idlePasses = 0
			if pass%passesPerReview == 0 {
				t.work.Review(time.Time{})
			}
			continue
		}
		idlePasses++
		yields := idlePasses - t.policy.Spins
		if yields == yieldsPerClockRead {
			idleSince = t.system.Now()
		}
		readsClock := yields > yieldsPerClockRead && yields%yieldsPerClockRead == 0
		if readsClock && t.system.Now().Sub(idleSince) > t.yieldTime {
			t.sleep(done, idleSince)
			t.adaptYieldTime(t.system.Now().Sub(idleSince))
			idlePasses = 0
			continue
		}
		t.Pause(idlePasses)
	}
}

// sleep returns when some work has moved, or when done.
func (t *Thread) sleep(done func() bool, idleSince time.Time) {
	t.work.Stalled(idleSince)
	for moved := false; !moved && !done(); {
		t.RunCommands()
		awaited := t.work.Awaited()
		Sleep(t.doorbell, awaited, func() (Wakeups, bool) {
			moved = t.work.LastPass()
			if moved {
				return Wakeups{}, false
			}
			limit := t.work.Review(idleSince)
			// Work that waits for several ranks in turn may have gone on to another, whose news would not ring.
			if done() || t.mailbox.Pending() || t.work.Awaited() != awaited {
				return Wakeups{}, false
			}
			t.placement.slept()
			return Wakeups{Limit: limit, Sockets: t.work.Sockets()}, true
		})
	}
}

// Stop makes the caller the progress thread for good, and ends the background goroutine. It refuses new work first,
// and then posts last, which must see to it that whoever drives the work in progress comes to an end.
// The caller may go on to Drive, and must then call Seal.
func (t *Thread) Stop(last Command) {
	t.mailbox.Close()
	t.Post(last)
	t.lock.Lock()
	t.stopping.Store(true)
	t.wake.Raise()
	t.stopped.Wait()
	t.mailbox.Drain()
}

// Seal runs the last commands, and refuses all that come later. Once it returns, the doorbell is no longer used.
func (t *Thread) Seal() {
	processPreference.remove(t.policy.Preferred)
	t.mailbox.Seal()
	t.mailbox.Drain()
}
