package progress_test

import (
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/progress"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// simulator is a progress.System whose goroutines are coroutines and whose clock is virtual. It runs one task at a
// time, and may switch tasks before and after each use of a lock, a signal or a doorbell. Production code makes one
// access at most to shared memory between two of those, so all its interleavings can occur. A seed decides everything.
type simulator struct {
	random *rand.Rand
	stay   float64 // the chance that a task runs on after a step; long runs and fine interleavings find different faults
	now    time.Time
	steps  int

	tasks   []*task
	current *task
	timers  []*timer
	sockets []func() bool // by descriptor: whether it is readable

	// stuck describes work that could move, or returns "". It is asked whenever every task is blocked.
	stuck func() string
	// dropsRaise, if it is set, plants a fault: it says whether to lose the signal that is being raised.
	dropsRaise func() bool
	fault      fault
	err        error
}

type task struct {
	resume func() (struct{}, bool)
	stop   func()
	yield  func(struct{}) bool

	until    func() bool // nil unless the task is blocked
	deadline time.Time   // zero if the block has none
	unlocked *mutex      // the mutex that the task has just unlocked, if that was its last step
}

func newSimulator(seed uint64, planted fault) *simulator {
	s := &simulator{random: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(0, 0), fault: planted}
	s.stay = pick(s, 0, 0.5, 0.9, 0.98)
	return s
}

func pick[T any](s *simulator, choices ...T) T { return choices[s.random.IntN(len(choices))] }

func (s *simulator) failf(format string, args ...any) {
	if s.err == nil {
		s.err = fmt.Errorf("at %v, step %d: %s", s.now.Sub(time.Unix(0, 0)), s.steps, fmt.Sprintf(format, args...))
	}
}

// run runs main and all that it starts. It demands progress: whenever every task is blocked, so that only a timeout
// could end the wait, nothing may be able to move. And in the end no task may be left.
func (s *simulator) run(main func()) error {
	const maxSteps = 1_000_000
	s.Go(main)
	for s.err == nil && len(s.tasks) > 0 {
		s.fireTimers()
		s.current = s.choose()
		if s.current == nil {
			s.skipToNextTimeout()
			continue
		}
		s.current.until = nil
		if _, alive := s.current.resume(); !alive {
			s.tasks = slices.DeleteFunc(s.tasks, func(t *task) bool { return t == s.current })
		}
		if s.steps > maxSteps {
			s.failf("the run does not end")
		}
	}
	s.current = nil
	for _, t := range s.tasks {
		t.stop()
	}
	return s.err
}

// choose returns a task that can run, or nil.
func (s *simulator) choose() (chosen *task) {
	runnable := 0
	for _, t := range s.tasks {
		if t.until == nil || t.until() || !t.deadline.IsZero() && !s.now.Before(t.deadline) {
			runnable++
			if s.random.IntN(runnable) == 0 {
				chosen = t
			}
		}
	}
	return chosen
}

func (s *simulator) skipToNextTimeout() {
	if stuck := s.stuck(); stuck != "" {
		s.failf("every goroutine is blocked, but %s", stuck)
		return
	}
	var timeouts []time.Time
	for _, t := range s.tasks {
		if !t.deadline.IsZero() {
			timeouts = append(timeouts, t.deadline)
		}
	}
	for _, t := range s.timers {
		timeouts = append(timeouts, t.at)
	}
	if len(timeouts) == 0 {
		s.failf("%d goroutines are blocked for ever", len(s.tasks))
		return
	}
	s.now = slices.MinFunc(timeouts, time.Time.Compare)
}

// step lets a moment pass, in which other tasks may run.
func (s *simulator) step() {
	if s.current == nil { // the run is over, and a deferred call is unwinding
		return
	}
	s.steps++
	s.now = s.now.Add(time.Duration(s.random.IntN(1000)))
	s.current.unlocked = nil
	if s.random.Float64() >= s.stay {
		s.suspend()
	}
}

var errStopped = errors.New("the run is over")

func (s *simulator) suspend() {
	if !s.current.yield(struct{}{}) {
		panic(errStopped)
	}
}

// block suspends the current task until a condition holds, for at most limit unless that is 0.
func (s *simulator) block(limit time.Duration, until func() bool) {
	t := s.current
	t.until = until
	if limit > 0 {
		t.deadline = s.now.Add(limit)
	}
	s.steps++
	s.suspend()
	t.deadline = time.Time{}
}

func (s *simulator) await(until func() bool) { s.block(0, until) }

func (s *simulator) sleep(d time.Duration) { s.block(max(d, 1), func() bool { return false }) }

// dawdle waits for a random time: mostly about as long as a wait takes to fall asleep, and now and then for several sweeps.
func (s *simulator) dawdle() {
	const us, ms = time.Microsecond, time.Millisecond
	s.sleep(time.Duration(s.random.Int64N(int64(pick(s, 5*us, 50*us, 50*us, 200*us, 200*us, 200*ms)))))
}

// all runs functions as tasks, and waits for them.
func (s *simulator) all(functions ...func()) {
	left := len(functions)
	for _, f := range functions {
		s.Go(func() {
			f()
			left--
		})
	}
	s.await(func() bool { return left == 0 })
}

func (s *simulator) policy() progress.Policy {
	return progress.Policy{Spins: pick(s, 0, 3), MinYield: pick(s, 0, 20*time.Microsecond), MaxYield: 50 * time.Microsecond}
}

func (s *simulator) Go(f func()) {
	t := new(task)
	t.resume, t.stop = iter.Pull(func(yield func(struct{}) bool) {
		defer func() {
			if r := recover(); r != nil && r != any(errStopped) {
				s.failf("panic: %v\n%s", r, debug.Stack())
			}
		}()
		t.yield = yield
		f()
	})
	s.tasks = append(s.tasks, t)
}

func (s *simulator) Now() time.Time { return s.now }
func (s *simulator) Relax()         { s.step() }
func (s *simulator) Yield()         { s.step() }
func (s *simulator) Gosched()       { s.step() }
func (*simulator) CurrentCPU() int  { return 0 }
func (*simulator) MoveToCPU(int)    {}
func (*simulator) LeaveCPU()        {}

type timer struct {
	*simulator
	at time.Time
	f  func()
}

func (s *simulator) AfterFunc(delay time.Duration, f func()) progress.Timer {
	t := &timer{simulator: s, f: f}
	t.Reset(delay)
	return t
}

func (t *timer) Reset(delay time.Duration) bool {
	wasSet := t.Stop()
	t.at = t.now.Add(delay)
	t.timers = append(t.timers, t)
	return wasSet
}

func (t *timer) Stop() bool {
	before := len(t.timers)
	t.timers = slices.DeleteFunc(t.timers, func(other *timer) bool { return other == t })
	return len(t.timers) < before
}

func (s *simulator) fireTimers() {
	s.timers = slices.DeleteFunc(s.timers, func(t *timer) bool {
		due := !s.now.Before(t.at)
		if due {
			s.Go(t.f)
		}
		return due
	})
}

type mutex struct {
	*simulator
	locked bool
	// unlocking, if it is set, is called as Unlock begins.
	unlocking func()
}

func (s *simulator) NewMutex() progress.Mutex { return &mutex{simulator: s} }

func (m *mutex) TryLock() bool {
	m.step()
	free := !m.locked
	m.locked = true
	m.step()
	return free
}

func (m *mutex) Lock() {
	for !m.TryLock() {
		m.await(func() bool { return !m.locked })
	}
}

func (m *mutex) Unlock() {
	if m.unlocking != nil {
		m.unlocking()
	}
	m.step()
	m.locked = false
	m.step()
	if m.current != nil {
		m.current.unlocked = m
	}
}

type signal struct {
	*simulator
	raised bool
}

func (s *simulator) NewSignal() progress.Signal { return &signal{simulator: s} }

func (g *signal) Raise() {
	if g.current != nil && g.dropsRaise != nil && g.dropsRaise() {
		return
	}
	g.step()
	g.raised = true
	g.step()
}

func (g *signal) Wait() {
	g.await(func() bool { return g.raised })
	g.raised = false
	g.step()
}

// newSocket returns a descriptor.
func (s *simulator) newSocket(readable func() bool) int {
	s.sockets = append(s.sockets, readable)
	return len(s.sockets) - 1
}

func (s *simulator) ready(fd unix.PollFd) bool { return fd.Fd >= 0 && s.sockets[fd.Fd]() }

func (s *simulator) Poll(fds []unix.PollFd) {
	s.step()
	for i, fd := range fds {
		if s.ready(fd) {
			fds[i].Revents = unix.POLLIN
		}
	}
	s.step()
}

type watch struct {
	*simulator
	armed  []unix.PollFd
	closed bool
}

func (s *simulator) NewWatch(ready func()) progress.Watch {
	w := &watch{simulator: s}
	s.Go(func() {
		for {
			s.await(func() bool { return w.closed || slices.ContainsFunc(w.armed, s.ready) })
			if w.closed {
				return
			}
			w.armed = slices.DeleteFunc(w.armed, s.ready)
			ready()
		}
	})
	return w
}

func (w *watch) Arm(fds []unix.PollFd) bool {
	w.step()
	w.armed = slices.Clone(fds)
	if w.fault == watchMissesReadySocket {
		w.armed = slices.DeleteFunc(w.armed, w.ready)
	}
	w.step()
	return true
}

func (w *watch) Disarm() { w.armed = nil }
func (w *watch) Close()  { w.closed = true }

// doorbell behaves as the one in shared memory does.
type doorbell struct {
	*simulator
	armed    bool
	from     int
	released bool
}

func (d *doorbell) Arm(from int) {
	d.step()
	d.from = from
	d.armed = d.fault != noLookAfterArming // with that fault, Sleep arms it
	d.step()
}

func (d *doorbell) Sleep(limit time.Duration, sockets []unix.PollFd) {
	d.step()
	d.armed = d.armed || d.fault == noLookAfterArming
	d.block(max(limit, 1), func() bool { return !d.armed || slices.ContainsFunc(sockets, d.ready) })
}

func (d *doorbell) Disarm() {
	d.step()
	d.armed = false
	d.step()
}

func (d *doorbell) Ring() {
	d.step()
	if d.released {
		d.failf("a doorbell was rung after its mailbox had been sealed")
	}
	if d.fault != postDoesNotRing {
		d.armed = false
	}
	d.step()
}

// ringFrom is how another rank of the host rings.
func (d *doorbell) ringFrom(rank int) {
	d.step()
	if d.from == transport.Anyone || d.from == rank {
		d.armed = false
	}
	d.step()
}
