package engine

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/transport"
)

// Patience says how a rank waits: it spins, then yields its core, then sleeps.
type Patience struct {
	Spins int // fruitless passes before the first yield
	// It yields for Least, and for up to Most after sleeps that proved short. Where
	// waking takes longer than Least, as on a busy hypervisor, two ranks would
	// otherwise each fall asleep while the other wakes, in every call.
	Least, Most time.Duration
	Goroutine   bool  // a peer is in this process, and may need this thread
	Home        *Home // nil if the rank has no one core to keep to
}

// pause lets a moment pass, after that many fruitless passes in a row.
func (e *Engine) pause(idlePasses int) {
	spinning := idlePasses <= e.Patience.Spins
	switch {
	case spinning:
		sys.Relax()
	case idlePasses == e.Patience.Spins+1 && e.Patience.Spins > 0:
		e.yieldOrMove()
	case idlePasses == 1 && e.Patience.Home != nil:
		e.headHome()
		sys.Yield()
	default:
		sys.Yield()
	}
	if e.polite && idlePasses == 1 || !spinning && (e.polite || e.Patience.Goroutine) {
		runtime.Gosched()
	}
}

const (
	// nap bounds the first sleep of a wait, which spares it the allocation that
	// it takes for a context to wake it. Later ones are long.
	nap       = 20 * time.Millisecond
	longSleep = time.Second

	passesPerReview = 256 // while work moves
	yieldsPerClock  = 8
)

// drive works until done.
func (e *Engine) drive(done func() bool) {
	var idlePasses int
	var idleSince time.Time
	for pass := 1; !done(); pass++ {
		if e.hasMail.Load() {
			e.readMail()
		}
		if e.progress() {
			if idlePasses = 0; pass%passesPerReview == 0 {
				e.review(time.Time{})
			}
			continue
		}
		idlePasses++
		switch yields := idlePasses - e.Patience.Spins; {
		case yields == yieldsPerClock:
			idleSince = time.Now()
		case yields > yieldsPerClock && yields%yieldsPerClock == 0 && time.Since(idleSince) > max(e.yielding, e.Patience.Least):
			e.sleep(done, idleSince)
			if idle := time.Since(idleSince); idle < 2*e.Patience.Most {
				e.yielding = min(2*idle, e.Patience.Most)
			} else {
				e.yielding = 0
			}
			idlePasses = 0
			continue
		}
		e.pause(idlePasses)
	}
}

// progress makes one bounded pass over all work, and reports whether any of it moved.
func (e *Engine) progress() bool {
	if e.halted() {
		return false
	}
	moved := e.advance()
	if len(e.held) > 0 {
		moved = e.advanceHeld() || moved
	}
	if len(e.busy) == 0 && e.wildcards.posted.count == 0 {
		return moved
	}
	if e.transmitAll() || moved {
		return true
	}
	if e.wildcards.posted.count > 0 {
		moved = e.receiveFromAll()
	}
	for _, p := range e.busy {
		moved = p.pending > 0 && e.receive(p) || moved
	}
	if moved {
		// Answers leave before the caller does, and ride with the plan's next messages.
		e.advance()
		e.transmitAll()
	}
	return moved
}

// sleep returns when some work has moved, or is done.
func (e *Engine) sleep(done func() bool, idleSince time.Time) {
	e.timeWaiters(idleSince)
	for !done() {
		if e.hasMail.Load() {
			e.readMail()
		}
		awaited := e.awaitedNews()
		e.Doorbell.Arm(awaited)
		// A read that finds no frame may still take in an acknowledgement or a ping, which no poll
		// would show again. So all reading comes first, and the last act before a sleep is to transmit.
		e.sweep()
		moved := e.progress() || !e.halted() && e.transmitAll()
		if !moved {
			limit := e.review(idleSince)
			// A step that waits for several ranks may have gone on to another, which would not ring.
			if !done() && !e.hasMail.Load() && e.awaitedNews() == awaited {
				e.placement.lookedAt = 0
				e.Doorbell.Sleep(limit, e.interests())
			}
		}
		if e.Doorbell.Disarm(); moved {
			return
		}
	}
}

func (e *Engine) awaitedNews() int {
	if len(e.busy) > 0 || e.running.op == nil || len(e.held) > 0 || e.wildcards.posted.count > 0 {
		return transport.Anyone
	}
	return e.running.blockedOn
}

// interests returns a poll entry for each socket, in their order.
func (e *Engine) interests() []unix.PollFd {
	e.fds = e.fds[:0]
	for _, p := range e.sockets {
		fd, events := p.conn.(transport.Socket).Interest()
		if p.broken != nil || e.halted() {
			fd = -1
		}
		e.fds = append(e.fds, unix.PollFd{Fd: int32(fd), Events: events})
	}
	return e.fds
}

// sweep reads and acknowledges what has come on any socket, wanted yet or not.
func (e *Engine) sweep() {
	if len(e.sockets) == 0 || e.halted() {
		return
	}
	sys.Poll(e.interests(), 0)
	for i, p := range e.sockets {
		if e.fds[i].Revents != 0 || p.unread || p.batched > 0 {
			e.serve(p)
		}
	}
}

func (e *Engine) serve(p *peer) {
	const mostFrames = 4096
	// A first miss may only mean that the transport's own buffer is empty.
	for frames, misses := 0, 0; misses < 2 && frames < mostFrames; frames++ {
		if !e.receive(p) {
			misses++
		}
	}
	e.transmit(p)
}
