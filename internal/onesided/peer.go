package onesided

import (
	"cmp"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/progress"
	"github.com/tutti-ccl/tutti/internal/rma"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/link"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// route is how a linked peer is reached. Only the driver uses it, but for describe.
type route interface {
	transport.Vectored
	Interest() (fd int, events int16)
	bell() transport.Doorbell
	// inspect looks for what frames do not show, such as the peer's death.
	inspect()
	// tick is called with each heartbeat. Urgent says that the peer's silence is near the limit.
	tick(urgent bool)
	describe() link.Info
	// rma returns the means by which the two agents read each other's memory.
	rma() rma.Domain
}

// peer is one link to another agent. One goroutine, its driver, does all its
// work without ever blocking on that agent. Others leave work in its mailbox.
type peer struct {
	agent   *Agent
	card    card
	number  uint64 // tells this link from earlier ones to the same agent
	address string
	aliases []string // guarded by the agent's lock
	route   route
	linking link.Timing

	mailbox progress.Mailbox
	reached atomic.Bool // it has answered a dial, or made one, since the last tick
	ending  atomic.Bool // it takes no more transfers
	counts  struct{ sent, received, read, lent atomic.Uint64 }

	done  chan struct{} // closed once it has left the agent
	cause error         // of its end, once done: nil if both agreed

	// The rest belongs to the driver.
	outbox
	inbox
	readings
	departure
	silence
	flows                map[uint64]*flow
	lookups              map[uint64]chan<- *outcome
	lastID               uint64 // odd at one end and even at the other
	bytesRead, bytesLent uint64 // in place: by this end, and by the other
	told                 bool   // a request has ended since it last made way
	err                  error

	outHeader     wire.Header
	portion, room pieceList // the pieces of one frame or read, and memory for them
	parts         [transport.MaxParts][]byte
}

const (
	// alertFor is how long a driver stays awake after its last work, since more is likely.
	alertFor = 200 * time.Microsecond
	// rudeFor is how long it keeps its thread from other goroutines.
	rudeFor = 250 * time.Microsecond
	// A copy on a GPU wakes nobody when it ends. While one is pending, the progress thread yields for longer, and then polls.
	gpuYieldTime    = 10 * alertFor
	gpuPollInterval = alertFor
)

func (a *Agent) newPeer(theirs card, number uint64, address string) *peer {
	p := &peer{
		agent: a, card: theirs, number: number, address: address, done: make(chan struct{}),
		flows: make(map[uint64]*flow), lookups: make(map[uint64]chan<- *outcome),
	}
	p.mailbox.Init(progress.OS{})
	if a.leads(&theirs) {
		p.lastID = 1
	}
	return p
}

func (p *peer) newID() uint64 {
	p.lastID += 2
	return p.lastID
}

// post has the progress thread run a command, and reports false if the link has ended.
func (p *peer) post(command func()) bool { return p.mailbox.Post(progress.Func(command)) }

// wake has the progress thread make a pass.
func (p *peer) wake() { p.post(func() {}) }

// drive is the link's progress thread. It runs until the link ends.
func (p *peer) drive() {
	p.mailbox.SetDoorbell(p.route.bell())
	p.ticker = time.AfterFunc(p.interval(), func() { p.post(p.tick) })
	pacer := progress.NewPacer(progress.OS{}, rudeFor)
	for p.err == nil {
		before := p.bytesSent + p.bytesReceived
		moved := p.step()
		pacer.EndPass(p.told)
		p.told = false
		switch {
		case moved && (len(p.flows) > 0 || p.bytesSent+p.bytesReceived != before): // not just a heartbeat
			pacer.Busy()
		case moved || p.err != nil:
		default:
			p.wait(pacer)
		}
	}
	p.finish()
}

// step makes one bounded pass over all work, and reports whether any of it moved.
func (p *peer) step() (moved bool) {
	moved = p.mailbox.Pending()
	if moved {
		p.mailbox.Drain()
	}
	frames := 0
	for p.err == nil && frames < framesPerPass && p.receive() {
		frames++
	}
	if p.err != nil {
		return false
	}
	moved = p.read() || moved
	moved = p.transmit() || moved || frames > 0
	p.counts.sent.Store(p.bytesSent)
	p.counts.received.Store(p.bytesReceived)
	p.counts.read.Store(p.bytesRead)
	p.counts.lent.Store(p.bytesLent)
	if frames == 0 {
		p.review()
	}
	return moved
}

// wait follows a pass that found no work. It yields the CPU if there was work a moment ago, and otherwise sleeps.
func (p *peer) wait(pacer *progress.Pacer) {
	limit := alertFor
	if p.awaitsGPU() {
		limit = gpuYieldTime
	}
	if pacer.Yield(limit) {
		return
	}
	if progress.Sleep(p.route.bell(), transport.Anyone, p.lastPass) {
		p.route.inspect()
	}
}

// lastPass is the pass before a sleep. If it finds no work either, it says what must end the sleep.
func (p *peer) lastPass() (wakeups progress.Wakeups, idle bool) {
	if p.step() || p.err != nil {
		return wakeups, false
	}
	wakeups.Limit = p.interval()
	if p.awaitsGPU() {
		wakeups.Limit = gpuPollInterval
	}
	fd, events := p.route.Interest() // after the pass, which may have left something to write
	wakeups.Sockets = []unix.PollFd{{Fd: int32(fd), Events: events}}
	return wakeups, true
}

func (p *peer) fail(err error) { p.err = cmp.Or(p.err, err) }

func (p *peer) stats() link.Info {
	info := p.route.describe()
	if info.Link, info.Unlink = p.linking, (link.Timing{}); info.Transport == "shm" {
		info.BytesSent, info.BytesReceived = p.counts.sent.Load(), p.counts.received.Load()
	}
	info.BytesSent += p.counts.lent.Load()
	if info.BytesReceived += p.counts.read.Load(); info.State <= link.Recovering && p.ending.Load() {
		info.State = link.Unlinking
	}
	return info
}
