package liveness

import (
	"context"
	"errors"
	"hash/fnv"
	"io"
	"net"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A lifeline is a connection whose orderly end shows that its owner's process has ended. The control connection cannot
// show that, because the kernel resets a socket that is closed with unread data, and a firewall can forge a reset.
// So the other end of a lifeline, the witness, never writes to it, and each process of a pair owns one.
//
// The owner writes only the lifeline's number and revocations. A revocation is ahead of the end in the same stream,
// so the witness cannot miss it. An owner that lets go of a lifeline while it lives revokes it for all channels first.
//
// The owner dials its lifeline if it has ever reached the witness. Otherwise it asks the witness to dial,
// so that a pair still works if a firewall lets only one of them make connections.

// These values of a route's Epoch say who owns the lifeline that is being dialed.
const (
	dialerOwns = iota
	acceptorOwns
)

// keepAlive keeps a lifeline in the tables of NATs and firewalls, and finds one that only the other end has lost.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 15 * time.Second, Interval: 15 * time.Second}

// revocationLimit bounds a write to a lifeline, which is made under the lock. It can block only
// once a paused witness has left tens of thousands of revocations unread.
const revocationLimit = 200 * time.Millisecond

// lastWordsLimit bounds how long the end of a lifeline is kept back while a control connection is still open. What a process
// wrote there before it ended must be heard first, and that connection has a reader of its own. It mostly ends at the same moment.
const lastWordsLimit = 200 * time.Millisecond

// LifelineID identifies a lifeline. The zero value stands for none.
type LifelineID struct {
	// Number rises with each lifeline that a process makes.
	Number uint64
	// Path is a digest of the connection's two addresses. It is the same at both ends, unless a proxy or NAT lies between them.
	Path uint64
}

type lifeline struct {
	LifelineID
	socket net.Conn

	// Only the witness sets these.
	ended     bool // in order
	longEnded bool // lastWordsLimit has passed since
}

// lifelines is a peer's state for keeping them.
//
// This process wants a new lifeline when it has none, when a channel has revoked it, or when it is stale. It then dials one,
// or asks for one once on each control connection. The asked process owes it until a dial of its own has been taken up.
type lifelines struct {
	own, theirs *lifeline // each is nil if there is none

	dialingLifeline [2]bool // by who is to own it
	lifelineErr     error   // of the latest dial
	askedForOwn     bool    // the other process has been asked to dial, since the latest connection was made
	owesTheirs      bool    // the other process has asked this one to dial, and no dial has begun since
	replacedAtOnce  bool    // a broken lifeline has been replaced since the last tick, so the next must wait for one
	disrupted       bool    // a control connection has broken or stalled since the latest one was made
	ownIsStale      bool    // heartbeats have had to take a new connection, so the path of own may be lost too
}

// lastLifeline is the number of the latest lifeline that this process has owned.
var lastLifeline uint64

func (p *peer) noteNewConnection() {
	p.ownIsStale = p.ownIsStale || p.disrupted && p.own != nil
	p.disrupted, p.askedForOwn, p.settled = false, false, false
	if p.reached {
		p.dialErr = nil // otherwise it still says why the address has not been verified
	}
}

// lacksLifeline reports whether a channel that is in use has no good lifeline of this process's.
func (c *channel) lacksLifeline() bool {
	p := c.peer
	return !c.retired && (p.own == nil || p.ownIsStale || p.own.Number == c.revokedOwn)
}

// needsLifeline reports whether a channel lacks a lifeline, and its rank is there to take one.
func (c *channel) needsLifeline() bool { return c.lacksLifeline() && c.isOpen() && !c.isLate() }

// makeLifelines starts to make those that are needed. What fails is tried again at the next tick.
func (p *peer) makeLifelines() {
	for _, c := range p.channels {
		if p.owesTheirs && !c.retired {
			p.dialLifeline(acceptorOwns)
		}
		switch {
		case !c.needsLifeline():
		case p.reached:
			p.dialLifeline(dialerOwns)
		case !p.askedForOwn:
			p.askedForOwn = true
			newest := p.connections[len(p.connections)-1]
			newest.queue(&frame{Kind: wantLifelineFrame})
		}
	}
}

func (p *peer) dialLifeline(owner uint64) {
	if p.dialingLifeline[owner] {
		return
	}
	p.dialingLifeline[owner] = true
	if owner == acceptorOwns {
		p.owesTheirs = false // at the start, so that a request which comes during the dial is not lost
	}
	attempt := p.newAttempt(wire.Lifeline)
	attempt.epoch = owner
	if p.lifelineErr == nil {
		attempt.at = p.address
	}
	go func() {
		conn, err := p.dial(attempt)
		mu.Lock()
		defer unlockAndNotify()
		p.dialingLifeline[owner], p.lifelineErr = false, err
		if err != nil && owner == acceptorOwns {
			p.owesTheirs, p.settled = true, false
		}
		switch {
		case socket.Refused(err):
			p.replaceLifelines() // a channel that has opened since may be a better sponsor
		case err != nil:
		case owner == dialerOwns:
			p.adoptOwnLifeline(conn)
		default:
			go p.witnessOnRequest(conn)
			p.makeLifelines() // in case it has been asked again
		}
	}()
}

// adoptOwnLifeline makes a connection this process's lifeline, in place of any earlier one.
func (p *peer) adoptOwnLifeline(conn net.Conn) {
	if p.closed() {
		_ = conn.Close() // it has no number, so its end means nothing
		return
	}
	p.dropOwnLifeline()
	lastLifeline++
	l := newLifeline(conn, lastLifeline)
	l.write(&frame{Kind: lifelineFrame, Number: l.Number})
	p.own, p.ownIsStale, p.askedForOwn, p.lifelineErr = l, false, false, nil
	p.noteChangeOfAll()
	go p.awaitBreak(l)
}

func newLifeline(conn net.Conn, number uint64) *lifeline {
	_ = socket.TCPConnOf(conn).SetKeepAliveConfig(keepAlive) // without it, a lost lifeline is found later
	return &lifeline{LifelineID: LifelineID{Number: number, Path: pathOf(conn)}, socket: conn}
}

// pathOf condenses a connection's two addresses, in a way that does not depend on which end is asking.
func pathOf(conn net.Conn) (path uint64) {
	for _, end := range []net.Addr{conn.LocalAddr(), conn.RemoteAddr()} {
		hash := fnv.New64a()
		_, _ = io.WriteString(hash, end.String()) // cannot fail
		path += hash.Sum64()
	}
	return path
}

// write sends a frame on this process's own lifeline. If it cannot, it resets the lifeline, which revokes it for all channels.
func (l *lifeline) write(f *frame) {
	_ = l.socket.SetWriteDeadline(time.Now().Add(revocationLimit))
	if wire.Write(l.socket, f) != nil {
		_ = socket.TCPConnOf(l.socket).SetLinger(0)
		_ = l.socket.Close()
	}
}

func (c *channel) revoke() {
	if own := c.peer.own; own != nil && own.Number != c.revokedOwn {
		own.write(&frame{Kind: revokeFrame, From: c.local, To: c.remote})
		c.revokedOwn = own.Number
		c.peer.settled = false
	}
}

// dropOwnLifeline closes this process's lifeline, in a way that cannot be taken for a death.
func (p *peer) dropOwnLifeline() {
	if p.own != nil {
		p.own.write(&frame{Kind: revokeAllFrame})
		_ = p.own.socket.Close()
		p.own = nil
	}
}

// awaitBreak is the reader of this process's own lifeline. Nothing is ever sent to it, so a read ends only when the lifeline does.
func (p *peer) awaitBreak(l *lifeline) {
	_, _ = l.socket.Read(make([]byte, 1))
	mu.Lock()
	defer unlockAndNotify()
	if p.own == l {
		p.dropOwnLifeline()
		p.noteChangeOfAll()
		p.replaceLifelines()
	}
}

// replaceLifelines is makeLifelines after one has broken or been refused. It acts once between ticks, in case each new one breaks too.
func (p *peer) replaceLifelines() {
	if !p.replacedAtOnce {
		p.replacedAtOnce = true
		p.makeLifelines()
	}
}

// witnessOnRequest is witness for a connection that the other process asked for. If it was not taken up, it is still owed.
func (p *peer) witnessOnRequest(conn net.Conn) {
	if p.witness(conn) {
		return
	}
	mu.Lock()
	defer mu.Unlock()
	p.owesTheirs, p.settled = true, false
	p.replaceLifelines()
}

// witness reads the other process's lifeline to its end. It reports whether that process made a lifeline of the connection at all.
func (p *peer) witness(conn net.Conn) (adopted bool) {
	defer conn.Close()
	defer context.AfterFunc(p.ctx, func() { _ = conn.Close() })()
	var first frame
	if wire.Read(conn, &first) != nil || first.Kind != lifelineFrame {
		return false
	}
	l := newLifeline(conn, first.Number)
	for current := p.adoptTheirLifeline(l); current; {
		var f frame
		err := wire.Read(conn, &f)
		current = p.receiveOnLifeline(l, &f, err)
	}
	return true
}

// adoptTheirLifeline reports false if a newer lifeline has overtaken this one.
func (p *peer) adoptTheirLifeline(l *lifeline) bool {
	mu.Lock()
	defer unlockAndNotify()
	if p.theirs != nil {
		if p.theirs.Number > l.Number {
			return false
		}
		_ = p.theirs.socket.Close()
	}
	p.theirs = l
	p.noteChangeOfAll()
	return true
}

// receiveOnLifeline acts on the result of a read, and reports whether the lifeline goes on.
func (p *peer) receiveOnLifeline(l *lifeline, f *frame, err error) bool {
	mu.Lock()
	defer unlockAndNotify()
	switch {
	case p.theirs != l:
		return false
	case err == nil && f.Kind == revokeFrame:
		// A rank names a lifeline only on an open channel. So if there is no channel, there is nothing to revoke.
		if c := p.channels[f.channelID()]; c != nil {
			c.revokedTheirs = l.Number
			c.noteChange()
		}
		return true
	case errors.Is(err, io.EOF):
		l.ended = true
		time.AfterFunc(lastWordsLimit, func() { p.stopAwaitingLastWords(l) })
	default:
		p.theirs = nil
	}
	p.noteChangeOfAll()
	return false
}

func (p *peer) stopAwaitingLastWords(l *lifeline) {
	mu.Lock()
	defer unlockAndNotify()
	l.longEnded = true
	p.noteChangeOfAll()
}
