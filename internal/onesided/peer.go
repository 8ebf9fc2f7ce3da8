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

// peerConn is the connection to a linked agent: a [localConn] or a [remoteConn].
// Only the link's progress thread uses it, except that any goroutine may call info.
type peerConn interface {
	transport.Vectored
	// Interest returns the file descriptor and the events that should end a sleep.
	Interest() (fd int, events int16)
	// doorbell returns the doorbell on which the progress thread sleeps.
	doorbell() transport.Doorbell
	// poll looks for what frames do not show, such as the peer's death.
	poll()
	// tick is called with each heartbeat. Urgent says that the peer's silence is near the limit.
	tick(urgent bool)
	info() link.Info
	// rma returns the means by which the two agents read each other's memory.
	rma() rma.Domain
}

// peer is this agent's end of one link. One goroutine, the link's progress thread, does all its work and never blocks
// on the other agent. Other goroutines post commands to its mailbox.
type peer struct {
	// These are set before the progress thread starts, and do not change.
	agent       *Agent
	info        agentInfo // the other agent's
	number      uint64    // tells this link from earlier ones to the same agent
	address     string    // by which the application knows the other agent
	conn        peerConn
	setupTiming link.Timing

	aliases []string // all addresses under which the peer table has it; guarded by the agent's lock
	mailbox progress.Mailbox
	reached atomic.Bool // a dial to or from the peer has succeeded; set by any goroutine, and cleared at each tick

	// The progress thread writes these for other goroutines to read.
	ending atomic.Bool // the link takes no more transfers
	counts byteCounts
	done   chan struct{} // closed once the link has ended and has left the peer table
	cause  error         // why it ended, to be read after done; nil if both ends agreed

	// The rest belongs to the progress thread.
	outbox
	inbox
	readState
	unlinkState
	heartbeatState
	flows                      map[uint64]*flow
	lookups                    map[uint64]chan<- *result
	lastID                     uint64 // of flows and lookups: odd at one end and even at the other
	bytesRead, bytesReadByPeer uint64 // in rendezvous: by this end, and by the other
	deviceOffers               int    // how many flows have offered the peer device memory to read
	wokeCaller                 bool   // a request has ended in this pass, so its caller may be waiting for this thread
	err                        error  // ends the progress thread

	// Scratch space, which keeps the data path from allocating.
	outHeader   wire.Header
	chunk       pieceList // the pieces of the frame at hand
	chunkBuffer pieceList // memory for those of a frame or a read
	parts       [transport.MaxParts][]byte
}

// byteCounts has copies of the progress thread's counts, as of its last pass.
type byteCounts struct{ sent, received, read, readByPeer atomic.Uint64 }

const (
	// yieldTime is how long a progress thread stays awake after its last work, since more is likely to follow.
	yieldTime = 200 * time.Microsecond
	// goschedInterval is how long it keeps its thread from other goroutines. Making way for them wakes other threads,
	// so it is rare unless a request has just ended.
	goschedInterval = 250 * time.Microsecond

	// A copy on a GPU wakes nobody when it ends. While one is pending, the progress thread yields for longer, and then polls.
	// The source of that copy yields as long, since waking it for its confirmation would take a good part of the copy's time.
	gpuYieldTime    = 10 * yieldTime
	gpuPollInterval = yieldTime
)

func (a *Agent) newPeer(theirs agentInfo, number uint64, address string) *peer {
	p := &peer{
		agent: a, info: theirs, number: number, address: address, done: make(chan struct{}),
		flows: make(map[uint64]*flow), lookups: make(map[uint64]chan<- *result),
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

// run is the link's progress thread. It runs until the link ends.
func (p *peer) run() {
	p.mailbox.SetDoorbell(p.conn.doorbell())
	p.ticker = time.AfterFunc(p.heartbeatInterval(), func() { p.post(p.tick) })
	pacer := progress.NewPacer(progress.OS{}, goschedInterval)
	for p.err == nil {
		before := p.bytesSent + p.bytesReceived
		moved := p.pass()
		pacer.EndPass(p.wokeCaller)
		p.wokeCaller = false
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

// pass makes one bounded pass over all work, and reports whether any of it moved.
func (p *peer) pass() (moved bool) {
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
	moved = p.pollReads() || moved
	moved = p.transmit() || moved || frames > 0
	p.counts.sent.Store(p.bytesSent)
	p.counts.received.Store(p.bytesReceived)
	p.counts.read.Store(p.bytesRead)
	p.counts.readByPeer.Store(p.bytesReadByPeer)
	if frames == 0 {
		p.checkEnd()
	}
	return moved
}

// wait follows a pass that found no work. It yields the CPU if there was work a moment ago, and otherwise sleeps.
func (p *peer) wait(pacer *progress.Pacer) {
	limit := yieldTime
	if p.awaitsGPU() || p.deviceOffers > 0 {
		limit = gpuYieldTime
	}
	if pacer.Yield(limit) {
		return
	}
	if progress.Sleep(p.conn.doorbell(), transport.Anyone, p.lastPass) {
		p.conn.poll()
	}
}

// lastPass is the pass before a sleep. If it finds no work either, it says what must end the sleep.
func (p *peer) lastPass() (wakeups progress.Wakeups, idle bool) {
	if p.pass() || p.err != nil {
		return wakeups, false
	}
	wakeups.Limit = p.heartbeatInterval()
	if p.awaitsGPU() {
		wakeups.Limit = gpuPollInterval
	}
	fd, events := p.conn.Interest() // after the pass, which may have left something to write
	wakeups.Sockets = []unix.PollFd{{Fd: int32(fd), Events: events}}
	return wakeups, true
}

// fail has the progress thread end the link. The first error stays.
func (p *peer) fail(err error) { p.err = cmp.Or(p.err, err) }

// stats describes the link, with the bytes that were read in rendezvous added to those of frames. Any goroutine may call it.
func (p *peer) stats() link.Info {
	info := p.conn.info()
	info.Link = p.setupTiming
	info.Unlink = link.Timing{}
	if info.Transport == "shm" {
		info.BytesSent = p.counts.sent.Load()
		info.BytesReceived = p.counts.received.Load()
	}
	info.BytesSent += p.counts.readByPeer.Load()
	info.BytesReceived += p.counts.read.Load()
	if info.State <= link.Recovering && p.ending.Load() {
		info.State = link.Unlinking
	}
	return info
}
