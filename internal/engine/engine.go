// Package engine runs one rank's operations: it steps through plans, matches
// messages, waits, and stops when the communicator fails.
//
// All its work is done by the driver, the goroutine that holds the token. A
// blocking call that finds the token free drives on its own goroutine, which
// spares it two hand-offs. Others leave their work in the mailbox. A background
// goroutine drives when there is work and no caller.
package engine

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// World is what the engine needs from the rest of the rank. Only the driver calls it.
type World interface {
	Plan(*operation.Shape) *plan.Plan
	// Connect starts links, each of which ends in a call of Attach or Unreachable.
	Connect(peers []int)
	// Share tells the other ranks of a failure found here.
	Share(*failure.Notice)
	// CheckMismatch hastens the comparison of ledgers, and returns a mismatch that is already known.
	CheckMismatch() *failure.Notice
	// Stragglers returns, soon, the ranks that have not reached a collective.
	Stragglers(seq uint64) []int
}

// Config describes a rank to its engine.
type Config struct {
	World      World
	Rank, Size int
	History    *operation.History
	Host       []int             // the ranks that share Board
	Staging    transport.Staging // nil if Host has one rank
	Doorbell   transport.Doorbell
	Passed     int // the size up to which a link in shared memory takes and gives a message whole, at once
	Patience   Patience
	// CloseLimit bounds Close. Only while a peer would lose data does it wait on, for DeliveryLimit in all.
	CloseLimit, DeliveryLimit time.Duration
}

// Engine is safe for concurrent use.
type Engine struct {
	Config

	token   sync.Mutex
	failure atomic.Pointer[failure.Notice]
	spare   atomic.Pointer[Request]

	hasMail  atomic.Bool
	sweepDue atomic.Bool
	mailbox  struct {
		sync.Mutex
		letters []letter
		closed  bool // takes no more requests
		sealed  bool // takes nothing, and the bell may be gone
	}
	kick, stop, stopped chan struct{}

	// The rest belongs to the driver.
	opened       []letter
	requests     backlog
	watches      map[<-chan struct{}]*contextWatch
	contextEnded bool                        // one that is watched, since the last review
	queue        fifo[pendingOp, *pendingOp] // collectives that wait their turn
	running      runner
	held         []*pendingOp // messages whose program is between parts, and those that came after one
	spareHeld    []*pendingOp
	holding      map[channel]bool
	programs     int // unfinished
	plans        planCache
	messages     uint64 // tagged operations so far
	peers        []*peer
	busy         []*peer // those with something to send or to wait for
	linked       []*peer // those that have a link
	sockets      []*peer
	departed     []int // the ranks that have closed
	wildcards    wildcards
	fds          []unix.PollFd
	needed       []int // peers to connect
	early        earlyPool
	doubt        *failure.Notice
	doubtUntil   time.Time
	closeBy      time.Time       // zero until Close
	cancelled    *failure.Notice // why Close ended some receives, if it did so without a failure
	yielding     time.Duration
	placement    placement
	sweeper      *time.Timer // set again by the sweep that it asks for
	sweepsSoon   bool        // the sweeper has been set early, to flush a batch of acceptances
	journal      recorder.Recorder
	polite       bool // another goroutine may be waiting for this thread
}

// letter is a request to admit, or a function to run on the driver.
type letter struct {
	request *Request
	run     func()
}

// sweepInterval bounds how long a peer waits for an acknowledgement from a rank that makes no calls.
const sweepInterval = 50 * time.Millisecond

// New starts an engine. Close stops it.
func New(config Config) *Engine {
	e := &Engine{
		Config: config, peers: make([]*peer, config.Size), watches: make(map[<-chan struct{}]*contextWatch),
		kick: make(chan struct{}, 1), stop: make(chan struct{}), stopped: make(chan struct{}),
	}
	e.sweeper = time.AfterFunc(time.Hour, func() {
		e.sweepDue.Store(true)
		e.hasMail.Store(true)
		e.wakeBackground()
	})
	e.sweeper.Stop() // until there is a socket
	if e.Patience.Home != nil {
		processHomes.add(e.Patience.Home)
	}
	go e.background()
	return e
}

func (e *Engine) background() {
	defer close(e.stopped)
	for {
		select {
		case <-e.stop:
			return
		case <-e.kick:
		}
		if e.token.TryLock() {
			e.polite = true
			e.readMail()
			e.drive(e.idle)
			e.release()
		}
	}
}

func (e *Engine) idle() bool { return e.requests.count == 0 }

// release gives up the token. Mail that came too late for this driver, and
// whose sender found the token taken, must not be left unread.
func (e *Engine) release() {
	unfinished := !e.idle()
	e.polite = false
	e.token.Unlock()
	if unfinished || e.hasMail.Load() {
		e.wakeBackground()
	}
}

func (e *Engine) wakeBackground() {
	select {
	case e.kick <- struct{}{}:
	default:
	}
}

// post leaves a letter for the driver, unless it is too late for it.
func (e *Engine) post(l letter) bool {
	box := &e.mailbox
	box.Lock()
	defer box.Unlock()
	if box.sealed || box.closed && l.request != nil {
		return false
	}
	box.letters = append(box.letters, l)
	e.hasMail.Store(true)
	e.Doorbell.Ring()
	e.wakeBackground()
	return true
}

func (e *Engine) readMail() {
	e.hasMail.Store(false)
	e.mailbox.Lock()
	e.opened, e.mailbox.letters = e.mailbox.letters, e.opened[:0]
	e.mailbox.Unlock()
	for _, l := range e.opened {
		if l.request != nil {
			e.admit(l.request)
		} else {
			l.run()
		}
	}
	clear(e.opened)
	if e.sweepDue.Swap(false) {
		e.sweep()
		e.sweepsSoon = false
		e.startSweeper()
	}
}

func (e *Engine) startSweeper() { e.sweeper.Reset(min(sweepInterval, e.CloseLimit/4)) }

// Attach hands over the link to a peer. After Close it is ignored, and stays its maker's to close.
func (e *Engine) Attach(rank int, conn transport.Conn) {
	e.post(letter{run: func() { e.attach(e.peer(rank), conn) }})
}

// Wake says that a link, or the board, has news that nothing else would show.
func (e *Engine) Wake(rank int) {
	e.post(letter{run: func() { e.serve(e.peer(rank)) }})
}

// Unreachable says that no link to a peer could be made. That fails whatever needs it.
func (e *Engine) Unreachable(rank int, err error) {
	e.post(letter{run: func() {
		if p := e.peer(rank); p.conn == nil {
			p.broken = err
		}
	}})
}

// Departed says that a peer has closed, after all that it sent had arrived.
func (e *Engine) Departed(rank int) {
	e.post(letter{run: func() {
		p := e.peer(rank)
		if !p.departed && rank != e.Rank {
			e.departed = append(e.departed, rank)
			e.wildcards.senders = nil
		}
		p.departed = true
	}})
}

// Fail fails the communicator, unless it has failed already.
func (e *Engine) Fail(notice *failure.Notice) {
	if e.failure.CompareAndSwap(nil, notice) {
		e.post(letter{run: e.abandon})
	}
}

// Failure returns why the communicator failed, or nil.
func (e *Engine) Failure() *failure.Notice { return e.failure.Load() }

// Close refuses new requests, lets those in progress finish while they move,
// waits until peers have what was sent to them, and closes the links. It must be called once.
func (e *Engine) Close() {
	deadline := time.Now().Add(e.CloseLimit)
	e.mailbox.Lock()
	e.mailbox.closed = true
	e.mailbox.Unlock()
	e.post(letter{run: func() { e.closeBy = deadline }})

	e.token.Lock() // for good
	close(e.stop)
	<-e.stopped
	e.readMail()
	e.drive(e.idle)
	e.drive(e.settled)
	processHomes.remove(e.Patience.Home)

	e.mailbox.Lock()
	e.mailbox.sealed = true
	e.mailbox.Unlock()
	e.readMail()
	e.sweeper.Stop()
	for _, p := range e.peers {
		if p != nil && p.conn != nil {
			p.conn.Close()
		}
	}
	e.peers, e.busy, e.linked, e.sockets = nil, nil, nil, nil
	e.wildcards = wildcards{}
	e.running, e.plans, e.early = runner{}, planCache{}, earlyPool{}
}

func (e *Engine) settled() bool {
	if e.Failure() != nil {
		return true
	}
	e.sweep()
	return e.unsettled() == nil
}

// unsettled returns a peer that may still lack something sent to it.
func (e *Engine) unsettled() (last *peer) {
	for _, p := range e.sockets {
		p.settling = true
		if !p.conn.Drain() && p.broken == nil && !p.departed && !e.canLeaveBehind(p) {
			last = p
		}
	}
	return last
}

// canLeaveBehind reports whether Close has waited long enough for a peer that is merely paused, and will find all its data when it wakes.
func (e *Engine) canLeaveBehind(p *peer) bool {
	conn, tells := p.conn.(interface{ Delivered() bool })
	return tells && time.Now().After(e.closeBy) && conn.Delivered()
}
