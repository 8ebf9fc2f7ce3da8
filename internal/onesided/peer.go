package onesided

import (
	"cmp"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/sys"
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

	// offer returns how the peer can read a region, in pieces of about that size, or nil if it had better not.
	offer(r *Region, pieceSize int) *offer
	// reader takes up an offer, or returns nil.
	reader(o *offer, into *Region) reader
	// forget has the peer drop what it holds of a region, and drop is the peer's side of that.
	forget(r *Region)
	drop(generation uint64)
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

	mail struct {
		sync.Mutex
		letters []func()
		bell    transport.Doorbell // nil until the driver starts
		sealed  bool
	}
	hasMail atomic.Bool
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
)

func (a *Agent) newPeer(theirs card, number uint64, address string) *peer {
	p := &peer{
		agent: a, card: theirs, number: number, address: address, done: make(chan struct{}),
		flows: make(map[uint64]*flow), lookups: make(map[uint64]chan<- *outcome),
	}
	if a.leads(&theirs) {
		p.lastID = 1
	}
	return p
}

func (p *peer) newID() uint64 {
	p.lastID += 2
	return p.lastID
}

// post has the driver run a letter, and reports false if it is too late for that.
func (p *peer) post(letter func()) bool {
	p.mail.Lock()
	defer p.mail.Unlock()
	if p.mail.sealed {
		return false
	}
	p.mail.letters = append(p.mail.letters, letter)
	if p.hasMail.Store(true); p.mail.bell != nil {
		p.mail.bell.Ring()
	}
	return true
}

func (p *peer) wake() { p.post(func() {}) }

func (p *peer) readMail(seal bool) {
	p.mail.Lock()
	letters := p.mail.letters
	p.mail.letters, p.mail.sealed = nil, seal
	p.hasMail.Store(false)
	p.mail.Unlock()
	for _, letter := range letters {
		letter()
	}
}

func (p *peer) drive() {
	p.mail.Lock()
	p.mail.bell = p.route.bell()
	p.mail.Unlock()
	p.ticker = time.AfterFunc(p.interval(), func() { p.post(p.tick) })
	for busyAt, politeAt := time.Now(), time.Now(); p.err == nil; {
		before := p.bytesSent + p.bytesReceived
		moved, now := p.step(), time.Now()
		// Making way for goroutines wakes other threads, so it is rare unless a caller has just been told.
		if p.told || now.Sub(politeAt) > rudeFor {
			runtime.Gosched()
			p.told, politeAt = false, time.Now()
		}
		switch {
		case moved && (len(p.flows) > 0 || p.bytesSent+p.bytesReceived != before): // not just a heartbeat
			busyAt = now
		case moved || p.err != nil:
		case now.Sub(busyAt) < alertFor || p.awaitsGPU() && now.Sub(busyAt) < 10*alertFor:
			sys.Yield()
		default:
			p.sleep()
		}
	}
	p.finish()
}

// step makes one bounded pass over all work, and reports whether any of it moved.
func (p *peer) step() (moved bool) {
	if moved = p.hasMail.Load(); moved {
		p.readMail(false)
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

func (p *peer) sleep() {
	bell := p.route.bell()
	bell.Arm(transport.Anyone)
	sleeps := !p.step() && p.err == nil
	if sleeps {
		limit := p.interval()
		if p.awaitsGPU() {
			limit = alertFor
		}
		fd, events := p.route.Interest() // after the step, which may have left something to write
		bell.Sleep(limit, []unix.PollFd{{Fd: int32(fd), Events: events}})
	}
	if bell.Disarm(); sleeps {
		p.route.inspect()
	}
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
