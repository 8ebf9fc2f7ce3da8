package link

import (
	"cmp"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
)

const (
	// ticksToStall is how many ticks make up Config.Stall.
	ticksToStall = 4
	// graceStalls is how many stalls beyond Config.Limit a link may go on connecting and yet move nothing.
	// It needs some, because a recovery may end just within the limit.
	graceStalls = 6
	// maxFailures is how many connections in a row may carry nothing before a link keeps to plain TCP, if that is allowed.
	// A stream can pass its provider's test and still carry nothing.
	maxFailures = 2
)

// watchdog ticks those of a set's links that are in use or without a connection. Its goroutine exists only while there are any.
type watchdog struct {
	mu      sync.Mutex
	added   []*Link // links that the goroutine has yet to take on
	running bool    // the goroutine exists, or has ended for good
}

// watch is what a link keeps to tell that its connection is silent, or that there may be a better one.
// Silence is counted in ticks and not by the clock, which leaves out this process's own pauses. The link's lock guards it.
type watch struct {
	watched      bool   // the watchdog has the link
	ticks        int    // since the link entered its state, or last made progress
	stuckTicks   int    // since the last progress, across connections
	stalledTicks int    // since the last progress or connection, spent in outwaitNetwork
	received     uint64 // bytes, at the last progress
	acknowledged uint64 // frames, at the last progress
	failures     int    // connections that have carried nothing since the last progress
	warned       bool   // the log says that the link is stuck
}

// noteUse gives the link to the watchdog, unless that has it. On the data path it costs one test of a flag.
func (l *Link) noteUse() {
	if !l.watched {
		l.startWatching()
	}
}

func (l *Link) startWatching() {
	l.watched = true
	if progress := l.conn.Progress(); progress.Waiting {
		l.received = progress.Received // what came while the link was idle must not pass for an answer to what it has just sent
	}

	w := &l.set.watchdog
	w.mu.Lock()
	defer w.mu.Unlock()
	w.added = append(w.added, l)
	if !w.running {
		w.running = true
		l.set.running.Go(l.set.runWatchdog)
	}
}

func (s *Set) interval() time.Duration { return s.Stall / ticksToStall }

// runWatchdog ticks the watched links until all are idle, or the set is closed or halted.
func (s *Set) runWatchdog() {
	var links []*Link
	for socket.Sleep(s.life, s.interval()) && !s.Halted() {
		links = append(links, s.watchdog.take()...)
		links = slices.DeleteFunc(links, (*Link).tick)
		if len(links) == 0 && s.watchdog.stop() {
			return
		}
	}
}

func (w *watchdog) take() []*Link {
	w.mu.Lock()
	defer w.mu.Unlock()
	added := w.added
	w.added = nil
	return added
}

// stop lets the goroutine end, and reports true, unless a link has been added meanwhile.
func (w *watchdog) stop() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.running = len(w.added) > 0
	return !w.running
}

// tick enforces the link's deadlines, and keeps acknowledgements flowing. It reports whether the link
// is idle, in which case the watchdog lets go of it until its next noteUse.
func (l *Link) tick() (idle bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	progress := l.conn.Progress()
	heard := progress.Received != l.received
	l.ticks++
	l.stuckTicks++
	if heard || !progress.Waiting || progress.Acknowledged != l.acknowledged {
		l.stuckTicks = 0
		l.received, l.acknowledged = progress.Received, progress.Acknowledged
	}
	l.warnIfStuck()
	stalled := l.stuckTicks > 0 && l.hasStream() && l.streamIsStalled()
	switch {
	case l.dialingFirst() && l.lasted(l.ticks) > l.set.Limit():
		l.fail(cmp.Or(l.dialErr, errSilent))
	case l.state == Recovering && l.lasted(l.ticks) > l.set.Limit():
		l.fail(l.unrecovered(l.dialErr))
	case !l.connected():
	case l.lasted(l.stuckTicks) > l.set.Limit()+graceStalls*l.set.Stall:
		l.fail(fmt.Errorf("has a link over %v on which connections are made, but nothing gets through", l.route))
	case l.stuckTicks == 0:
		l.ticks, l.stalledTicks, l.failures = 0, 0, 0
		if heard && progress.Reading { // on a slow path, the sender of a large frame would hear nothing else for long
			l.conn.Acknowledge()
			l.wake()
		}
	case stalled || l.stream != nil && l.stream.IsBeingRead():
		l.outwaitNetwork(stalled)
	case l.ticks == 1: // a small frame has not asked for an acknowledgement
		l.conn.Ping()
		l.wake()
	case l.ticks > ticksToStall:
		l.failures++
		l.lose(errSilent)
	}
	if l.state == Ready {
		l.searchForRailsIfDue()
	}
	idle = l.over() || l.connected() && !heard && !progress.Waiting
	l.watched = !idle
	return idle
}

// streamIsStalled probes the stream's network.
func (l *Link) streamIsStalled() bool {
	defer l.wake() // the stream may have found data or an error, of which its descriptor will not tell
	return l.stream.Stalled()
}

// outwaitNetwork handles a tick at which the network may be what holds a stream up. Congestion can do that
// for many seconds, and another connection on the same path would only lose what is in flight. So the link waits
// for Config.Patience, and looks for a way around if its probe is stalled. The tick counts toward no other limit.
func (l *Link) outwaitNetwork(stalled bool) {
	l.ticks--
	l.stuckTicks--
	l.stalledTicks++
	switch lasted := l.lasted(l.stalledTicks); {
	case lasted > l.set.Patience:
		l.failures++
		l.lose(errStalled)
	case stalled && lasted >= l.set.Stall:
		l.searchForDetour()
	}
}

// dialingFirst reports whether this end is dialing for the link's first connection.
func (l *Link) dialingFirst() bool { return l.state == Connecting && l.stopDialing != nil }

// warnIfStuck logs once for each spell in which a link cannot be made, or moves nothing.
func (l *Link) warnIfStuck() {
	stuck := l.stuckTicks + l.stalledTicks
	if l.state == Recovering || l.dialingFirst() {
		stuck = max(stuck, l.ticks)
	}
	if stuck == 0 {
		l.warned = false
	}
	if !l.warned && !l.over() && l.set.Suspicious != nil && l.set.Suspicious(l.lasted(stuck)) {
		l.warned = true
		l.log(slog.LevelWarn, "tutti: nothing gets through a link, though heartbeats do",
			"cause", cmp.Or(l.dialErr, l.cause, errSilent), "fails_after", l.set.Limit())
	}
}

func (l *Link) lasted(ticks int) time.Duration { return time.Duration(ticks) * l.set.interval() }

func (l *Link) unrecovered(dialErr error) error {
	return fmt.Errorf("lost its link (%w), and could not make it again: %w", l.cause, cmp.Or(dialErr, errSilent))
}
