package liveness

import (
	"cmp"
	"time"
)

// Status is what this process knows of its contact with one rank of one communicator.
type Status struct {
	// Connected says that the channel is open on a control connection, or that this end has asked to open it there.
	Connected bool
	// Heard says that the rank has opened its end of the channel at some time.
	Heard bool
	// Quiet is the time since the rank was heard or first watched, to within an interval. Pauses of this process do not count.
	Quiet time.Duration
	// Refusal is not nil if, since then, the rank's port has refused a connection or its process has said that it has
	// no such rank. A firewall can forge the first, so it is no proof of a death.
	Refusal error
	// Verified says that this process has dialed the rank's successfully, or was in contact with it before this communicator.
	Verified bool
	// DialErr says why the latest dial failed, or is nil if it did not.
	DialErr error
	// Own and Theirs are the two processes' lifelines. Each is zero if it is missing, or revoked for this communicator.
	Own, Theirs LifelineID
	// Ended says that Theirs has reached an orderly end, and that what the rank said before has been received.
	Ended bool
}

// channelID names a channel by the tokens of its two ranks.
type channelID struct{ local, remote uint64 }

// channel joins an Endpoint to one other rank. It lasts as long as the Endpoint,
// whatever happens to connections, because a revocation must never be forgotten.
type channel struct {
	channelID
	endpoint *Endpoint
	handler  Handler
	rank     int // the other one
	peer     *peer

	watched   bool // this end keeps the channel open; otherwise it only answers the other end
	retired   bool // this end has no more use for the contact
	inherited bool // the two processes were in contact before this channel was made
	dialing   Dialing
	suspected bool

	heard   bool
	heardAt time.Duration // on the peer's clock, not counting heartbeats on connections that are still open
	late    bool          // the Handler has been told that the rank is late, and must be told when it is heard
	refusal error

	revokedOwn, revokedTheirs uint64 // the numbers of the latest lifelines that were revoked for this channel
}

// channel returns the channel to a rank, and makes it if there is none.
func (e *Endpoint) channel(rank int) *channel {
	if c := e.channels[rank]; c != nil {
		return c
	}
	p := peerOf(&e.config.Peers[e.rank], &e.config.Peers[rank], e.secret.TLS)
	c := &channel{
		channelID: channelID{local: e.token, remote: e.config.Peers[rank].Token},
		endpoint:  e, handler: e.config.Handler, rank: rank, peer: p,
		retired: e.tombstone, inherited: p.hadChannel, heardAt: p.clock,
	}
	e.channels[rank] = c
	p.addChannel(c)
	return c
}

func (c *channel) watch(dialing Dialing) {
	if c.retired {
		return
	}
	if !c.watched {
		c.watched = true
		c.heardAt = c.peer.clock
	}
	c.dialing = max(c.dialing, dialing)
	c.peer.settled = false
	for _, conn := range c.peer.connections {
		if conn.channels[c] == nil {
			conn.requestOpen(c)
		}
	}
	c.peer.connectFor(c)
}

func (c *channel) isVerified() bool { return c.inherited || c.peer.reached }

// awaitsDial reports whether this process has yet to verify the address of the rank.
func (c *channel) awaitsDial() bool { return c.dialing == DialToVerify && !c.isVerified() }

func (c *channel) send() {
	for _, conn := range c.peer.connections {
		conn.markDue(c)
	}
}

func (c *channel) isOpen() bool {
	for _, conn := range c.peer.connections {
		if conn.isOpen(c) {
			return true
		}
	}
	return false
}

// quiet returns how long the rank has not been heard. Any frame counts, on any connection on which the channel is open.
func (c *channel) quiet() time.Duration {
	heardAt := c.heardAt
	for _, conn := range c.peer.connections {
		if conn.isOpen(c) {
			heardAt = max(heardAt, conn.heardAt)
		}
	}
	return c.peer.clock - heardAt
}

// isLate reports whether the rank has missed a heartbeat.
func (c *channel) isLate() bool { return c.quiet() > 2*c.endpoint.config.Interval }

func (c *channel) setSuspected(suspected bool) (processChanged bool) {
	if c.suspected == suspected {
		return false
	}
	c.suspected = suspected
	if suspected {
		c.peer.suspicions++
		return c.peer.suspicions == 1
	}
	c.peer.suspicions--
	return c.peer.suspicions == 0
}

func (c *channel) status() Status {
	p := c.peer
	s := Status{Heard: c.heard, Quiet: c.quiet(), Refusal: c.refusal, Verified: c.isVerified(), DialErr: cmp.Or(p.dialErr, p.lifelineErr)}
	for _, conn := range p.connections {
		s.Connected = s.Connected || conn.channels[c] != nil
	}
	if p.own != nil && p.own.Number != c.revokedOwn {
		s.Own = p.own.LifelineID
	}
	if p.theirs != nil && p.theirs.Number != c.revokedTheirs {
		s.Theirs, s.Ended = p.theirs.LifelineID, p.theirs.longEnded || p.theirs.ended && !c.isOpen()
	}
	return s
}

// close revokes the lifeline, so that this process's exit cannot overtake a goodbye that is held up, and pass for a death.
func (c *channel) close() {
	c.revoke()
	c.setSuspected(false)
	for _, conn := range c.peer.connections {
		if conn.channels[c] != nil {
			conn.detach(c)
			conn.queue(&frame{Kind: closedFrame, From: c.local, To: c.remote})
		}
	}
	c.peer.removeChannel(c)
}

// changed holds the channels whose Handlers are to be told of a change once the lock is let go.
// It is empty whenever the lock is free.
var changed []*channel

func (c *channel) noteChange() {
	c.peer.settled = false
	changed = append(changed, c)
}

// unlockAndNotify lets go of the lock, and tells Handlers of the changes that were made under it.
func unlockAndNotify() {
	channels := changed
	changed = nil
	mu.Unlock()
	for _, c := range channels {
		c.handler.Changed(c.rank)
	}
}
