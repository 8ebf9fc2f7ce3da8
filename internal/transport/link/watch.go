package link

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"
)

// watch is what a link keeps to tell that its path is silent, or that there may
// be a better one. It counts ticks, which leaves out this process's own pauses.
type watch struct {
	ticks        int    // in this state, or since the peer was last heard
	fruitless    int    // ticks without progress, across connections
	heard        uint64 // bytes, at the last progress
	acknowledged uint64 // frames, at the last progress
	warned       bool   // that it is stuck
	setbacks     int    // paths that came to nothing since then

	improving                    bool
	sinceResume, nextImprovement int // ticks
}

const (
	// ticksToStall is how many ticks make up Config.Stall.
	ticksToStall = 4
	// lastChance is how many stalls beyond the limit a link may connect and move nothing. A recovery may end just within the limit.
	lastChance = 6
	// After this many setbacks a link does without RDMA, if it may: a path can pass its test and still carry nothing.
	maxSetbacks = 2
	// A rail that has come back is looked for after this many ticks, and then ever more rarely.
	firstImprovement, rarestImprovement = ticksToStall, 32 * ticksToStall
)

func (l *Link) tick() {
	l.mu.Lock()
	defer l.mu.Unlock()
	pulse := l.conn.Pulse()
	heard := pulse.Received != l.heard
	if l.ticks, l.fruitless = l.ticks+1, l.fruitless+1; heard || !pulse.Waiting || pulse.Acknowledged != l.acknowledged {
		l.fruitless, l.heard, l.acknowledged = 0, pulse.Received, pulse.Acknowledged
	}
	l.warnIfStuck()
	switch {
	case l.state == Connecting && l.stopReaching != nil && l.lasted(l.ticks) > l.set.Limit():
		l.fail(cmp.Or(l.obstacle, errSilent))
	case l.state == Recovering && l.lasted(l.ticks) > l.set.Limit():
		l.fail(l.unrecovered(l.obstacle))
	case !l.connected():
	case l.lasted(l.fruitless) > l.set.Limit()+lastChance*l.set.Stall:
		l.fail(fmt.Errorf("has a link over %v on which connections are made, but nothing gets through", l.route))
	case l.fruitless == 0:
		if l.ticks, l.setbacks = 0, 0; heard && pulse.Reading { // on a slow path, the sender hears nothing else for long
			l.conn.Acknowledge()
			l.wake()
		}
	case l.ticks == 1: // a small frame has not asked for an answer
		l.conn.Ping()
		l.wake()
	case l.ticks > ticksToStall:
		l.setbacks++
		l.lose(errSilent)
	}
	if l.state == Ready {
		l.seekRails()
	}
}

// warnIfStuck logs once for each spell in which a link cannot be made, or moves nothing.
func (l *Link) warnIfStuck() {
	stuck := l.fruitless
	if l.state == Recovering || l.state == Connecting && l.stopReaching != nil {
		stuck = max(stuck, l.ticks)
	}
	if stuck == 0 {
		l.warned = false
	}
	if !l.warned && !l.over() && l.set.Suspicious != nil && l.set.Suspicious(l.lasted(stuck)) {
		l.warned = true
		l.log(slog.LevelWarn, "tutti: nothing gets through a link, though heartbeats do", "cause", cmp.Or(l.obstacle, l.cause, errSilent), "fails_after", l.set.Limit())
	}
}

func (l *Link) lasted(ticks int) time.Duration { return time.Duration(ticks) * l.set.interval() }

func (l *Link) unrecovered(obstacle error) error {
	if obstacle == nil {
		obstacle = errSilent
	}
	return fmt.Errorf("lost its link (%w), and could not make it again: %w", l.cause, obstacle)
}

func (l *Link) seekRails() {
	if _, rdma := l.set.Allowed(l.peer); !rdma || l.set.Rank > l.peer || l.improving {
		return
	}
	if l.sinceResume++; l.sinceResume >= l.nextImprovement {
		l.nextImprovement += min(l.nextImprovement, rarestImprovement)
		l.improve()
	}
}
