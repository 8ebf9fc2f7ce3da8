package onesided

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
)

// heartbeatState tracks how long a peer has not been heard. The progress thread counts that time in its own heartbeats,
// which leaves out the time for which this process was paused.
type heartbeatState struct {
	ticker      *time.Timer
	silentTicks int
	suspected   bool
}

const (
	// ticksToSuspicion is how many heartbeats go by before a peer is suspected. With this many,
	// a peer is dialed at least twice between the end of an outage of 80% of the limit and the limit.
	ticksToSuspicion = 12
	// ticksOfSlack are not counted as silence. One had partly passed when the peer was last heard, and the peer's
	// next heartbeat was not due for another.
	ticksOfSlack = 2
)

// heartbeatInterval is the time between heartbeats. Both ends get the same, from the shorter of their limits.
func (p *peer) heartbeatInterval() time.Duration {
	return min(p.agent.values.Suspicion(), p.info.Silence) / ticksToSuspicion
}

// heard is called at any sign of the peer's life.
func (p *peer) heard() {
	p.silentTicks = 0
	if p.suspected {
		p.suspected = false
		p.log(slog.LevelInfo, "tutti: a suspected agent has been heard again")
	}
}

// tick sends a heartbeat, and judges the peer's silence.
func (p *peer) tick() {
	p.silentTicks++
	if p.reached.Swap(false) {
		p.heard()
	}
	silent := time.Duration(p.silentTicks-ticksOfSlack) * p.heartbeatInterval()
	limit, suspicion := p.agent.info.Silence, p.agent.values.Suspicion()
	if silent >= suspicion && !p.suspected {
		p.suspected = true
		p.log(slog.LevelWarn, "tutti: an agent is silent and suspected, and will be unlinked at the silence limit",
			"silent", suspicion, "limit", limit)
	}
	if silent >= limit+socket.Grace(limit) {
		p.fail(fmt.Errorf("it has been silent for %v", limit))
	}
	if len(p.control) == 0 {
		p.queueFrame(heartbeatFrame, 0, nil)
	}
	p.conn.tick(limit-silent <= suspicion/2)
	p.ticker.Reset(p.heartbeatInterval())
}

// log leaves the work to another goroutine, since a log handler may block and the progress thread must not.
func (p *peer) log(level slog.Level, message string, args ...any) {
	go p.agent.values.Log.With("agent", p.address).Log(context.Background(), level, message, args...)
}
