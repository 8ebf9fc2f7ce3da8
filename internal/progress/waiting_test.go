package progress_test

import (
	"flag"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/progress"
	"github.com/tutti-ccl/tutti/internal/transport"
)

var (
	seeds     = flag.Uint64("seeds", 1000, "how many seeds of the simulator each scenario runs")
	firstSeed = flag.Uint64("seed", 0, "the first of them")
)

// fault is a mistake that is planted in the simulated machine or work, with the effect that it would have in production code.
type fault string

const (
	noFault                fault = ""
	noLookAfterArming      fault = "no second look after arming"
	noLookAfterUnlock      fault = "no look at the mailbox after the unlock"
	lookBeforeUnlock       fault = "the look at the mailbox comes before the unlock"
	noHandOver             fault = "unfinished work is not handed to the background"
	postDoesNotRing        fault = "a post does not ring the doorbell"
	staleAwaited           fault = "the doorbell stays armed for a rank that is no longer awaited"
	watchMissesReadySocket fault = "the watch misses a socket that is ready already"
)

// A scenario is the main function of a simulated run. It must set the simulator's stuck.
type scenario func(*simulator)

func simulate(run scenario, seed uint64, planted fault) (*simulator, error) {
	s := newSimulator(seed, planted)
	return s, s.run(func() { run(s) })
}

var scenarios = []struct {
	name   string
	run    scenario
	faults []fault
}{
	{"thread", runThread, []fault{
		noLookAfterArming, noLookAfterUnlock, lookBeforeUnlock, noHandOver, postDoesNotRing, staleAwaited, watchMissesReadySocket,
	}},
	{"pacer", runPacer, []fault{noLookAfterArming, postDoesNotRing}},
	{"engines", runEngines, []fault{noLookAfterArming, postDoesNotRing}},
}

func TestNoWakeUpIsLost(t *testing.T) {
	for _, sc := range scenarios {
		t.Run(sc.name, func(t *testing.T) {
			for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
				if _, err := simulate(sc.run, seed, noFault); err != nil {
					t.Fatalf("%v\nreplay with: go test ./internal/progress -run %s -seed %d -seeds 1", err, t.Name(), seed)
				}
			}
		})
	}
}

func TestTheSimulatorCatchesPlantedFaults(t *testing.T) {
	const enough = 5000
	for _, sc := range scenarios {
		for _, planted := range sc.faults {
			t.Run(sc.name+"/"+string(planted), func(t *testing.T) {
				for seed := range uint64(enough) {
					if _, err := simulate(sc.run, seed, planted); err != nil {
						t.Logf("seed %d: %v", seed, err)
						return
					}
				}
				t.Errorf("%d seeds did not catch it", enough)
			})
		}
	}
}

func TestASeedReplaysItsRun(t *testing.T) {
	for _, sc := range scenarios {
		for seed := range uint64(20) {
			first, _ := simulate(sc.run, seed, noFault)
			second, _ := simulate(sc.run, seed, noFault)
			if first.steps != second.steps || !first.now.Equal(second.now) {
				t.Errorf("%s took %d and then %d steps with seed %d", sc.name, first.steps, second.steps, seed)
			}
		}
	}
}

const (
	modelPeers    = 2
	sweepInterval = 50 * time.Millisecond
)

// job needs one piece of news from each of a list of peers, in turn.
type job struct{ needs []int }

// model is work with no purpose but to wait: jobs that run in order, and a socket that must be read.
type model struct {
	*simulator
	thread   progress.Thread
	sweeper  progress.Sweeper
	doorbell *doorbell
	lock     *mutex // the progress lock

	jobs       []*job
	news       [modelPeers]int
	unrun      int       // commands that the mailbox has taken
	fd         int       // of the socket
	unreadFrom time.Time // when the oldest unread byte came to the socket, or zero
}

// NewMutex finds the progress lock, which is the first that a Thread makes.
func (m *model) NewMutex() progress.Mutex {
	made := &mutex{simulator: m.simulator}
	if m.lock == nil {
		m.lock = made
	}
	return made
}

func (m *model) Idle() bool                   { return len(m.jobs) == 0 }
func (*model) Stalled(time.Time)              {}
func (*model) Review(time.Time) time.Duration { return time.Second }
func (m *model) Sockets() []unix.PollFd       { return []unix.PollFd{{Fd: int32(m.fd)}} }

func (m *model) canMove() bool { return !m.Idle() && m.news[m.jobs[0].needs[0]] > 0 }

// Pass takes what news the first job needs. Like an Await step, it reports a move only once it has had all of it.
func (m *model) Pass() bool {
	defer m.step()
	for m.step(); m.canMove(); m.step() {
		j := m.jobs[0]
		m.news[j.needs[0]]--
		j.needs = j.needs[1:]
		if len(j.needs) == 0 {
			m.jobs = m.jobs[1:]
			return true
		}
	}
	return false
}

func (m *model) LastPass() bool {
	m.Sweep()
	return m.Pass()
}

func (m *model) Awaited() int {
	switch {
	case m.fault == staleAwaited && m.doorbell.armed:
		return m.doorbell.from
	case m.Idle():
		return transport.Anyone
	}
	return m.jobs[0].needs[0]
}

func (m *model) Sweep() bool {
	m.step()
	m.checkSocket()
	m.unreadFrom = time.Time{}
	m.step()
	return m.Idle()
}

func (m *model) checkSocket() {
	if waited := m.now.Sub(m.unreadFrom); !m.unreadFrom.IsZero() && waited > sweepInterval+5*time.Millisecond {
		m.failf("the socket has been unread for %v", waited)
	}
}

func (m *model) writeSocket() {
	if m.unreadFrom.IsZero() {
		m.unreadFrom = m.now
	}
}

func (m *model) describeStuck() string {
	switch {
	case m.unrun > 0:
		return fmt.Sprintf("%d commands are unread", m.unrun)
	case m.canMove():
		return "a job has its news"
	}
	return ""
}

// post posts f by one of the thread's methods, and counts it until it has run.
func (m *model) post(by func(progress.Command) bool, f func()) {
	m.unrun++
	if !by(progress.Func(func() { m.unrun--; f() })) {
		m.unrun--
	}
}

func (m *model) admit(j *job) {
	m.sweeper.Use()
	m.jobs = append(m.jobs, j)
}

// call runs a job in one of the ways that the engine has: in the background, or on the caller's goroutine for a time or to its end.
func (m *model) call(j *job) {
	done := func() bool { return len(j.needs) == 0 }
	if pick(m.simulator, true, false, false) || !m.thread.TryAcquire() {
		m.post(m.thread.Submit, func() { m.admit(j) })
	} else {
		m.thread.RunCommands()
		m.admit(j)
		over := false
		limit := m.AfterFunc(pick(m.simulator, 0, 30*time.Microsecond, time.Hour), func() {
			m.post(m.thread.Post, func() { over = true })
		})
		m.thread.Drive(func() bool { return over || done() })
		limit.Stop()
		m.thread.Release(m.Idle())
	}
	m.await(done)
}

// holdBriefly takes the lock as a fast path does.
func (m *model) holdBriefly() {
	if m.thread.TryAcquire() {
		m.step()
		m.thread.Release(m.Idle())
	}
}

// plantReleaseFaults loses the signal that Release raises, in the cases in which a faulty Release would not raise it.
func (m *model) plantReleaseFaults() {
	type sight struct{ idle, commands bool }
	before := make(map[*task]sight)
	m.lock.unlocking = func() { before[m.current] = sight{m.Idle(), m.thread.HasCommands()} }
	m.dropsRaise = func() bool {
		if m.current.unlocked != m.lock {
			return false
		}
		seen := before[m.current]
		return m.fault == noLookAfterUnlock && seen.idle ||
			m.fault == lookBeforeUnlock && seen.idle && !seen.commands ||
			m.fault == noHandOver && !m.thread.HasCommands()
	}
}

// repeatedly returns a task that does something a few times, at random moments.
func repeatedly(s *simulator, times int, do func()) func() {
	return func() {
		for range times {
			s.dawdle()
			do()
		}
	}
}

// runThread sets callers, posters, brief holders of the lock, peers and a socket on one Thread, and then stops it.
func runThread(s *simulator) {
	m := &model{simulator: s, doorbell: &doorbell{simulator: s}}
	s.stuck = m.describeStuck
	m.fd = s.newSocket(func() bool { return !m.unreadFrom.IsZero() })
	m.sweeper.Init(&m.thread, m, sweepInterval)
	m.thread.Start(m, s.policy(), m.doorbell, m)
	m.plantReleaseFaults()
	m.post(m.thread.Post, m.sweeper.Enable)

	const callers, calls = 2, 2
	call := func() { m.call(&job{needs: s.random.Perm(modelPeers)}) }
	poster := repeatedly(s, 4, func() { m.post(m.thread.Post, func() {}) })
	tasks := []func(){poster, repeatedly(s, 4, m.holdBriefly), repeatedly(s, 3, m.writeSocket)}
	for range callers {
		tasks = append(tasks, repeatedly(s, calls, call))
	}
	for peer := range modelPeers {
		tasks = append(tasks, repeatedly(s, callers*calls, func() {
			m.news[peer]++
			m.doorbell.ringFrom(peer)
		}))
	}
	s.all(tasks...)

	// A byte comes to the socket just as the sweeper is about to rest, or when it has come to rest.
	if len(s.timers) == 1 {
		s.sleep(s.timers[0].at.Sub(s.now) + pick(s, 0, sweepInterval) + time.Duration(s.random.IntN(20_000)))
	}
	m.writeSocket()
	s.sleep(4 * sweepInterval)
	m.checkSocket()
	if len(s.timers) > 0 {
		s.failf("an idle thread has a timer")
	}

	s.all(poster, repeatedly(s, 1, func() {
		m.thread.Stop(progress.Func(func() {}))
		m.thread.Drive(m.Idle)
		m.thread.Seal()
		m.sweeper.Close()
		m.doorbell.released = true
	}))
	if stuck := m.describeStuck(); stuck != "" {
		s.failf("the thread has stopped, but %s", stuck)
	}
}

// runPacer has posters reach a goroutine that is a progress thread for its whole life, until one of them ends it.
func runPacer(s *simulator) {
	var mailbox progress.Mailbox
	mailbox.Init(s)
	wakeUp := &doorbell{simulator: s}
	unrun, ended := 0, false
	s.stuck = func() string {
		if unrun > 0 {
			return fmt.Sprintf("%d commands are unread", unrun)
		}
		return ""
	}
	post := func(f func()) {
		unrun++
		if !mailbox.Post(progress.Func(func() { unrun--; f() })) {
			unrun--
		}
	}
	pass := func() bool {
		moved := mailbox.Pending()
		if moved {
			mailbox.Drain()
		}
		return moved
	}
	serve := func() {
		mailbox.SetDoorbell(wakeUp)
		pacer := progress.NewPacer(s, 10*time.Microsecond)
		for !ended {
			moved := pass()
			pacer.EndPass(false)
			if moved {
				pacer.Busy()
			} else if !pacer.Yield(20 * time.Microsecond) {
				progress.Sleep(wakeUp, transport.Anyone, func() (progress.Wakeups, bool) {
					return progress.Wakeups{Limit: time.Second}, !pass()
				})
			}
		}
		mailbox.Seal()
		wakeUp.released = true
		mailbox.Drain()
	}
	poster := repeatedly(s, 4, func() { post(func() {}) })
	s.all(serve, poster, poster, func() {
		poster()
		post(func() { ended = true })
	})
	if unrun > 0 {
		s.failf("%d commands never ran", unrun)
	}
}
