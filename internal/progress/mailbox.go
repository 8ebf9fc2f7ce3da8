package progress

import (
	"sync/atomic"

	"github.com/tutti-ccl/tutti/internal/transport"
)

// Command is work that another goroutine leaves for the progress thread.
type Command interface {
	// Run is called once, on the progress thread.
	Run()
}

// Func makes a function a [Command].
type Func func()

// Run implements [Command].
func (f Func) Run() { f() }

// stage is how far a mailbox has got in shutting down.
type stage uint8

const (
	open   stage = iota
	closed       // it refuses Submit, and still takes Post
	sealed       // it refuses everything
)

// Mailbox carries commands from any goroutine to the progress thread, in the order in which they were posted.
// Call Init before any other method.
type Mailbox struct {
	pending atomic.Bool // commands is not empty; written under mu, and read without it

	mu       Mutex // guards the next three fields
	commands []Command
	doorbell transport.Doorbell // may be nil
	stage    stage

	spare []Command // the list that the last Drain emptied; belongs to the progress thread
}

// Init readies a zero Mailbox.
func (m *Mailbox) Init(scheduler Scheduler) { m.mu = scheduler.NewMutex() }

// SetDoorbell has each later Post and Submit ring a doorbell. Commands that are waiting already ring nothing.
func (m *Mailbox) SetDoorbell(doorbell transport.Doorbell) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.doorbell = doorbell
}

// Post leaves a command and rings the doorbell. It reports false, and does neither, if the mailbox is sealed.
func (m *Mailbox) Post(c Command) bool { return m.add(c, sealed, true) }

// Submit is Post for a command that brings new work, which a closed mailbox refuses too.
func (m *Mailbox) Submit(c Command) bool { return m.add(c, closed, true) }

func (m *Mailbox) add(c Command, refusedFrom stage, ring bool) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.stage >= refusedFrom {
		return false
	}
	m.commands = append(m.commands, c)
	m.pending.Store(true)
	if ring && m.doorbell != nil {
		m.doorbell.Ring() // under the lock, so that Seal waits for it
	}
	return true
}

// Pending reports whether a command is waiting. It costs one load.
func (m *Mailbox) Pending() bool { return m.pending.Load() }

// Drain runs the commands that are waiting. Those that they post are left for the next Drain.
// Only the progress thread may call it.
func (m *Mailbox) Drain() {
	m.mu.Lock()
	commands := m.commands
	m.commands, m.spare = m.spare, nil
	m.pending.Store(false)
	m.mu.Unlock()

	for _, c := range commands {
		c.Run()
	}
	clear(commands)
	m.spare = commands[:0]
}

// Close makes Submit refuse from here on.
func (m *Mailbox) Close() { m.advance(closed) }

// Seal makes Post and Submit refuse from here on. The commands that are waiting still need a Drain.
func (m *Mailbox) Seal() { m.advance(sealed) }

func (m *Mailbox) advance(to stage) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stage = max(m.stage, to)
}
