package progress

import (
	"time"

	"golang.org/x/sys/unix"
)

// Sweepable is work whose sockets must be read even while nobody drives it. Only the progress thread calls its methods.
type Sweepable interface {
	// Sweep reads and answers what has come on the sockets. It reports whether the work is at rest: nothing
	// is in progress, and nothing is left to do until one of the sockets is ready.
	Sweep() (atRest bool)
	Sockets() []unix.PollFd
}

// Sweeper has the progress thread sweep the sockets, so that a rank which makes no calls still answers its peers.
//
// While the sockets are in use it sweeps on a timer, which adds no system call to calls that come back to back.
// After a whole interval without use it stops the timer and waits for a socket to be ready, which costs nothing.
// Until there is a socket it does neither.
//
// A Sweeper belongs to the progress thread. Call Init before any other method.
type Sweeper struct {
	thread   *Thread
	work     Sweepable
	interval time.Duration

	timer    Timer // nil until Enable
	watch    Watch
	watching bool // the watch is armed, and the timer is not set
	used     bool // the sockets have been in use since the last sweep
	hastened bool // the timer has been set early
}

// Init readies a zero Sweeper. No peer will wait longer than interval for an answer.
func (s *Sweeper) Init(thread *Thread, work Sweepable, interval time.Duration) {
	*s = Sweeper{thread: thread, work: work, interval: interval}
}

// Enable starts the sweeping, unless it has started.
func (s *Sweeper) Enable() {
	if s.timer != nil {
		return
	}
	// The command rings no doorbell, since a progress thread that sleeps is polling the sockets itself.
	command := Func(s.sweep)
	due := func() { s.thread.post(command, sealed, false) }
	s.watch = s.thread.system.NewWatch(due)
	s.timer = s.thread.system.AfterFunc(s.interval, due)
}

// Use must be called whenever the sockets may be read or written outside a sweep, or the set of them may have changed.
// What the watch was armed with may not hold after that.
func (s *Sweeper) Use() {
	s.used = true
	if s.watching {
		s.resumeTimer()
	}
}

func (s *Sweeper) resumeTimer() {
	s.watching = false
	s.watch.Disarm()
	s.timer.Reset(s.interval)
}

// SweepWithin brings the next sweep forward. The sockets must be in use.
func (s *Sweeper) SweepWithin(delay time.Duration) {
	if !s.hastened { // setting the timer again would put off a sweep that has been promised
		s.hastened = true
		s.timer.Reset(delay)
	}
}

func (s *Sweeper) sweep() {
	if s.watching {
		s.Use() // so that a socket which is always ready makes no more sweeps than the timer would
	}
	atRest := s.work.Sweep()
	s.watching = atRest && !s.used && s.watch.Arm(s.work.Sockets())
	s.used, s.hastened = false, false
	if !s.watching {
		s.timer.Reset(s.interval)
	}
}

// Close ends the sweeping. The thread must have been sealed.
func (s *Sweeper) Close() {
	if s.timer != nil {
		s.timer.Stop()
		s.watch.Close()
	}
}
