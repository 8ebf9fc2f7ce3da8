package liveness

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// peerKey says which communicators share their contact with a process. Both processes come to the same grouping.
// Communicators that listen on different interfaces or ports, or differ on TLS, must not share their connections.
type peerKey struct {
	incarnation   wire.Incarnation
	local, remote string // the addresses of each end
	tls           bool
}

func keyOf(local, remote *topo.PeerInfo, tls bool) peerKey {
	sorted := func(info *topo.PeerInfo) string {
		var text []byte
		for _, address := range slices.SortedFunc(slices.Values(info.Addresses), netip.AddrPort.Compare) {
			text = append(address.AppendTo(text), ' ')
		}
		return string(text)
	}
	return peerKey{incarnation: remote.Incarnation, local: sorted(local), remote: sorted(remote), tls: tls}
}

// peers holds the processes to which some Endpoint has a channel.
var peers = make(map[peerKey]*peer)

// peer is this process's contact with another. If a communicator has several ranks in this process, that may be this very one.
type peer struct {
	key         peerKey
	addresses   []netip.AddrPort
	sameNetwork bool            // the two processes share a network namespace
	ctx         context.Context // ends when the last channel closes
	cancel      context.CancelFunc

	channels    map[channelID]*channel
	connections []*connection // at most one that each end has dialed
	hadChannel  bool          // some channel has been open
	suspicions  int           // how many channels suspect the process
	anyLate     bool          // some channel may be late or refused, and must then be told when the process is heard

	// settled lets a tick skip the channels. Only checkChannels sets it. Whatever changes a channel,
	// a connection or a lifeline clears it, unless the change can give a tick nothing to do.
	settled bool

	timer    *time.Timer
	interval time.Duration // of the timer, or 0 while it is stopped
	lastTick time.Duration // the uptime at that moment
	clock    time.Duration // advances at each tick, and leaves out the pauses of this process
	heardAt  time.Duration // on that clock

	dialer
	lifelines
}

func peerOf(local, remote *topo.PeerInfo, tls bool) *peer {
	key := keyOf(local, remote, tls)
	if peers[key] == nil {
		p := &peer{key: key, addresses: remote.Addresses, sameNetwork: local.Network == remote.Network, channels: make(map[channelID]*channel)}
		p.ctx, p.cancel = context.WithCancel(context.Background())
		peers[key] = p
	}
	return peers[key]
}

func (p *peer) closed() bool { return p.ctx.Err() != nil }

func (p *peer) addChannel(c *channel) {
	p.channels[c.channelID] = c
	p.settled = false
	p.tickAtLeastEvery(c.endpoint.config.Interval)
}

func (p *peer) removeChannel(c *channel) {
	delete(p.channels, c.channelID)
	p.settled = false
	if len(p.channels) > 0 {
		return
	}
	delete(peers, p.key)
	p.cancel()
	p.timer.Stop()
	p.dropOwnLifeline()
	for _, conn := range p.connections {
		_ = conn.socket.Close()
	}
}

func (p *peer) noteChangeOfAll() {
	for _, c := range p.channels {
		c.noteChange()
	}
}

func (p *peer) tickAtLeastEvery(interval time.Duration) {
	if p.interval != 0 && p.interval <= interval {
		return
	}
	if p.interval == 0 {
		p.lastTick = sys.Uptime()
	}
	p.scheduleTick(interval)
}

// scheduleTick sets the timer for the next multiple of an interval, so that all peers' ticks wake the process once.
// Each process has a random offset, so that the ranks of a machine do not all wake together.
func (p *peer) scheduleTick(interval time.Duration) {
	p.interval = interval
	offset := time.Duration(wire.Self >> 32)
	wait := interval - (sys.Uptime()+offset)%interval
	if p.timer == nil {
		p.timer = time.AfterFunc(wait, p.tick)
	} else {
		p.timer.Reset(wait)
	}
}

// tick sends a heartbeat. It looks at the channels only if something may be amiss, so its cost does not grow with idle communicators.
func (p *peer) tick() {
	mu.Lock()
	defer unlockAndNotify()
	if p.closed() || p.interval == 0 {
		return
	}
	previous := p.clock
	now := sys.Uptime()
	p.clock += min(now-p.lastTick, 2*p.interval) // a longer gap was a pause of this process, and not the other's silence
	p.lastTick = now
	p.replacedAtOnce = false

	for _, conn := range p.connections {
		conn.queueHeartbeat()
	}
	if !p.settled || p.heardAt < previous {
		p.interval = p.checkChannels(previous)
	}
	if p.interval != 0 {
		p.scheduleTick(p.interval)
	}
}

// checkChannels reports the ranks that are late, and retries whatever has failed. It returns the
// interval that the channels need, which is 0 once there is no connection and all have been retired.
func (p *peer) checkChannels(previous time.Duration) (interval time.Duration) {
	inUse := len(p.connections) > 0
	p.settled = inUse && !p.owesTheirs
	for _, c := range p.channels {
		if own := c.endpoint.config.Interval; interval == 0 || own < interval {
			interval = own
		}
		inUse = inUse || !c.retired
		if c.watched {
			p.checkOn(c, previous)
		}
		if c.lacksLifeline() || c.watched && c.awaitsDial() {
			p.settled = false
		}
	}
	p.makeLifelines()
	if !inUse {
		return 0
	}
	return interval
}

// checkOn is a watched channel's part of a tick. The tick before it came at previous.
func (p *peer) checkOn(c *channel, previous time.Duration) {
	if c.isLate() {
		c.late, p.anyLate = true, true
		c.noteChange()
	}
	for _, conn := range p.connections {
		// The other rank may not have started when it was last asked, or may have left a tombstone since.
		if !conn.isOpen(c) {
			p.settled = false
			if conn.heardAt >= previous {
				conn.requestOpen(c)
			}
		}
	}
	p.connectFor(c)
}

// hear notes that a frame has come on a connection.
func (p *peer) hear(conn *connection) {
	p.heardAt, conn.heardAt = p.clock, p.clock
	if !p.anyLate {
		return
	}
	p.anyLate = false
	for _, c := range p.channels {
		switch {
		case !c.late && c.refusal == nil:
		case conn.isOpen(c):
			c.late, c.refusal = false, nil
			c.noteChange()
		case c.isOpen():
			p.anyLate = true // its turn comes with a frame on the other connection
		}
	}
}

// refuse notes that a channel's rank seems not to be there.
func (p *peer) refuse(c *channel, why error) {
	c.refusal, p.anyLate = why, true
	c.noteChange()
}
