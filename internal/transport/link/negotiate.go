package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/tcp"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// The first connection and every later one begin alike. Either end may dial. The two make a path, and the
// dialer sends a request. The acceptor gives up any connection that it has, and answers. Request and answer
// each say how much their sender has received, and the other end resumes from there.
// If both ends dial at once, the lower rank's request is granted.

type request struct {
	Number  uint64 // among the dialer's requests
	Granted uint64 // the last of the acceptor's requests that the dialer has granted
	At      tcp.Position
}

func (r *request) Fields(c *wire.Codec) {
	wire.Number(c, &r.Number)
	wire.Number(c, &r.Granted)
	wire.Number(c, &r.At.Frames)
	wire.Number(c, &r.At.Bytes)
}

type answer struct {
	Granted bool
	At      tcp.Position
}

func (a *answer) Fields(c *wire.Codec) {
	c.Bool(&a.Granted)
	wire.Number(c, &a.At.Frames)
	wire.Number(c, &a.At.Bytes)
}

// negotiation numbers the requests, to tell a fresh one from one that events have overtaken, whose position may be stale.
type negotiation struct {
	requested uint64 // this end's last request
	pending   bool   // that request has been sent, and is neither answered nor given up
	used      uint64 // this end's last request that became the connection
	granted   uint64 // the peer's last request that this end granted
}

var (
	errCrossed   = errors.New("it said that it was dialing this rank, but no connection came")
	errPeerMoved = errors.New("the peer asked for it")
)

// startDialing dials, in place of any earlier dialing, until the link has a connection or is over.
func (l *Link) startDialing() {
	if l.stopDialing != nil {
		l.stopDialing()
	}
	ctx, stop := context.WithCancel(l.set.life)
	l.stopDialing = stop
	l.noteUse()
	// A refusal is not final, since a firewall can forge it. The set's owner learns of a death, and the watchdog keeps the limit.
	first := l.state == Connecting
	final := func(err error) bool { return l.set.Halted() || first && socket.LastingShortage(err) }
	l.set.running.Go(func() {
		_, err := socket.RetryUntil(ctx, final, func() (net.Conn, error) { return nil, l.attempt(ctx, nil) })
		l.mu.Lock()
		defer l.mu.Unlock()
		switch {
		case err == nil || ctx.Err() != nil:
		case l.state == Connecting:
			l.fail(err)
		default:
			l.fail(l.unrecovered(err))
		}
	})
}

// attempt dials once. The search is nil unless the link has a connection already.
func (l *Link) attempt(dialing context.Context, s *search) error {
	ctx, cancel := context.WithTimeout(dialing, l.set.attemptLimit())
	defer cancel()
	conn, err := l.set.Dial(ctx, l.peer)
	reached := err == nil
	if reached {
		if err = l.negotiate(ctx, dialing, conn, s); err != nil {
			err = fmt.Errorf("tried %v (%w)", conn.RemoteAddr(), err)
		}
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil && dialing.Err() == nil && s == nil {
		l.dialErr = err
		if !errors.Is(err, errCrossed) { // the ranks of a healthy job often dial each other at once
			l.stats.Retries++
		}
		if reached && ctx.Err() != nil {
			l.failures = maxFailures // a stream's set-up has hung, and there is no time for another such attempt
		}
	}
	return err
}

// negotiate is the dialer's side of a new connection. The attempt ends with ctx, and the link wants it until dialing ends.
func (l *Link) negotiate(ctx, dialing context.Context, conn net.Conn, s *search) error {
	defer conn.Close()
	var p path
	defer p.discard()
	terms := l.terms(s)
	err := socket.WithContext(ctx, conn, func() (err error) {
		p, err = l.set.connect(ctx, conn, terms)
		return err
	})
	if err != nil {
		return err
	}
	asked, err := l.newRequest(dialing, &p, s)
	if err != nil {
		return err
	}
	var got answer
	err = socket.WithContext(ctx, conn, func() error {
		if err := wire.Write(conn, &asked); err != nil {
			return err
		}
		return wire.Read(conn, &got)
	})
	if err == nil && !got.Granted {
		err = errCrossed
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.pending || l.requested != asked.Number {
		return nil // the peer's request has taken the place of this one
	}
	l.pending = false
	if err == nil && !l.over() {
		l.used = asked.Number
		err = l.resume(&p, got.At)
	}
	if err != nil && s != nil && l.state == Recovering {
		l.startDialing() // the link gave up a working connection for this one
	}
	return err
}

// terms returns the dialer's terms for a stream. The search may be nil.
func (l *Link) terms(s *search) transport.Terms {
	l.mu.Lock()
	defer l.mu.Unlock()
	terms := transport.Terms{Peer: l.peer, Dialed: true, Urgent: l.state == Recovering}
	if s != nil {
		terms.MinGrade, terms.Urgent = s.minGrade, errors.Is(s.cause, errStalled)
	}
	return terms
}

// newRequest suspends the link's connection, so that the position in the request stays true.
func (l *Link) newRequest(dialing context.Context, p *path, s *search) (request, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if dialing.Err() != nil {
		return request{}, errors.New("too late")
	}
	if s != nil {
		if !l.takes(s, p.route()) {
			return request{}, errors.Join(errors.New("no better path"), p.degraded)
		}
		// The link gives up a working connection for a better one. This attempt is its recovery, so enter must not start another.
		l.state = Recovering
		l.ticks = 0
		l.cause = s.cause
		l.noteUse()
		l.wake()
	}
	l.requested++
	l.pending = true
	return request{Number: l.requested, Granted: l.granted, At: l.conn.Suspend()}, nil
}

// accept is the acceptor's side of a new connection: it answers a request, and takes over the path if it grants that.
func (l *Link) accept(p *path, r *request) {
	stale := r.Number <= l.granted || r.Granted < l.used
	crossed := l.pending && l.set.Rank < l.peer && r.Granted < l.requested
	// A link that has closed still answers a peer that lost the confirmation of its unlink.
	granted := !stale && !crossed && (!l.over() || l.conn.Progress().PeerLeaving)
	a := answer{Granted: granted}
	if granted {
		l.granted = r.Number
		l.pending = false
		a.At = l.conn.Suspend()
	}
	_ = p.socket.SetWriteDeadline(time.Now().Add(time.Second)) // a new socket has room, so the write does not block
	err := wire.Write(p.socket, &a)
	if !granted || l.over() {
		return
	}
	if err == nil {
		err = l.resume(p, r.At)
	}
	if err == nil || l.over() {
		return
	}
	if l.connected() {
		l.lose(err)
	} else {
		l.startDialing() // any dial that this request overtook has ended
	}
}

// resume makes a path the link's connection, and goes on sending from the peer's position.
func (l *Link) resume(p *path, theirs tcp.Position) error {
	route := p.route()
	if err := l.conn.Resume(p.socket, p.stream, theirs); err != nil {
		if errors.Is(err, tcp.ErrProtocol) {
			l.fail(err)
		}
		if socket.OutOfDescriptors(err) {
			socket.NoteShortage(err)
			return socket.Shortage(err)
		}
		return err
	}
	l.stats.BytesCopied = l.currentStats().BytesCopied
	l.stream, p.stream = p.stream, nil
	l.recordConnection(route, p.degraded)
	l.connections++
	l.route = route
	l.cause, l.dialErr = nil, nil
	l.ticks, l.stalledTicks = 0, 0
	l.connectedAt = time.Now()
	l.nextSearch = l.lasted(firstRailSearch)
	if l.failures >= maxFailures {
		l.nextSearch = l.lasted(rarestRailSearch)
	}
	next := Ready
	if !l.unlinkBegan.IsZero() {
		next = Unlinking
	}
	if !l.enter(next) {
		l.wake() // the link was in that state already, on the connection that the peer gave up
	}
	return nil
}

// recordConnection counts a new connection, and warns if it takes another route than the last, or the first lacks a rail.
func (l *Link) recordConnection(route route, degraded error) {
	if l.state == Connecting {
		if degraded != nil {
			l.set.warnOfRails.Do(func() {
				l.log(slog.LevelWarn, "tutti: a link does not use every RDMA port", "path", route, "unused", degraded)
			})
		}
		return
	}
	l.stats.Recoveries++
	if !route.equal(l.route) {
		l.stats.Failovers++
		cause := errors.Join(cmp.Or(l.cause, errPeerMoved), degraded)
		l.log(slog.LevelWarn, "tutti: a link has changed its path", "from", l.route, "to", route, "cause", cause)
	}
}
