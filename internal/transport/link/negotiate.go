package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/transport/tcp"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// The first connection and every later one begin alike. Either end may dial; the
// two lay a path, and the dialer sends a request. The other gives up any connection
// that it has, and answers. If both dial at once, the lower rank's request is granted.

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

// negotiation tells a fresh request from one that events have overtaken, whose position may be stale.
type negotiation struct {
	requested uint64 // this end's last request
	pending   bool   // it has been sent, and is not answered or given up
	used      uint64 // this end's last request that became the connection
	granted   uint64 // the peer's
}

var errCrossed = errors.New("it said that it was dialing this rank, but no connection came")

// reach dials, in place of any earlier dialing, until the link has a connection or is over.
func (l *Link) reach() {
	if l.stopReaching != nil {
		l.stopReaching()
	}
	ctx, stop := context.WithCancel(l.set.life)
	l.stopReaching = stop
	// A refusal is not final, since a firewall can forge it. The owner knows of a death, and the ticks keep the limit.
	first := l.state == Connecting
	final := func(err error) bool { return l.set.Halted() || first && socket.LastingShortage(err) }
	l.set.running.Go(func() {
		_, err := socket.RetryUntil(ctx, final, func() (net.Conn, error) { return nil, l.attempt(ctx, 0) })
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

// improve looks, beside a link that works, for a path of more rails than it has.
func (l *Link) improve() {
	ctx, stop := context.WithCancel(l.set.life)
	l.stopReaching, l.improving = stop, true
	width := l.route.width()
	l.set.running.Go(func() {
		defer stop()
		var err error
		if ports, _ := l.set.RDMA.Ports(); len(ports) > width {
			err = l.attempt(ctx, width+1)
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.improving = false; err != nil && !l.over() {
			l.log(slog.LevelDebug, "tutti: a link found no more rails", "error", err)
		}
	})
}

var (
	errImproved  = errors.New("there is a path of more rails")
	errPeerMoved = errors.New("the peer asked for it")
)

// attempt makes a connection with at least that many rails.
func (l *Link) attempt(reaching context.Context, width int) (err error) {
	ctx, cancel := context.WithTimeout(reaching, l.set.attemptLimit())
	defer cancel()
	laying := false
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if err != nil && reaching.Err() == nil && width == 0 {
			l.obstacle = err
			l.stats.Retries++
			if laying && ctx.Err() != nil {
				l.setbacks = maxSetbacks // there is no time for another such attempt
			}
		}
	}()
	if l.set.Faults.Refuses(inject.TCP, l.peer) {
		return inject.ErrInjected
	}
	conn, err := l.set.Dial(ctx, l.peer)
	if err != nil {
		return err
	}
	defer conn.Close()
	var p path
	defer p.discard()
	err = socket.WithContext(ctx, conn, func() (err error) {
		laying = true
		p, err = l.set.lay(conn, l.peer, true)
		return err
	})
	if err == nil && p.route().width() < width {
		err = errors.Join(errors.New("no better path"), p.lacks)
	}
	var asked request
	if err == nil {
		asked, err = l.ask(reaching)
	}
	if err != nil {
		return fmt.Errorf("tried %v (%w)", conn.RemoteAddr(), err)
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
		return nil // the peer's request has taken its place
	}
	if l.pending = false; err == nil && !l.over() {
		l.used = asked.Number
		err = l.resume(&p, got.At)
	}
	if err != nil && width > 0 && l.state == Recovering {
		l.reach()
	}
	if err != nil {
		return fmt.Errorf("tried %v (%w)", conn.RemoteAddr(), err)
	}
	return nil
}

func (l *Link) ask(reaching context.Context) (request, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if reaching.Err() != nil {
		return request{}, errors.New("too late")
	}
	if l.connected() { // it gives up a path that works for a better one, and this attempt is its recovery
		l.state, l.ticks, l.cause = Recovering, 0, errImproved
		l.wake()
	}
	l.requested, l.pending = l.requested+1, true
	return request{Number: l.requested, Granted: l.granted, At: l.conn.Suspend()}, nil
}

// accept answers a request.
func (l *Link) accept(p *path, r *request) {
	stale := r.Number <= l.granted || r.Granted < l.used
	crossed := l.pending && l.set.Rank < l.peer && r.Granted < l.requested
	// A link that has closed still answers a peer that lost the confirmation of its unlink.
	granted := !stale && !crossed && (!l.over() || l.conn.Pulse().PeerLeaving)
	a := answer{Granted: granted}
	if granted {
		l.granted, l.pending, a.At = r.Number, false, l.conn.Suspend()
	}
	_ = p.socket.SetWriteDeadline(time.Now().Add(time.Second)) // a new socket has room for it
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
	} else { // a dial that this request overtook has ended
		l.reach()
	}
}

func (l *Link) resume(p *path, theirs tcp.Position) error {
	var bypass tcp.Bypass
	if p.stream != nil {
		bypass = p.stream
	}
	route := p.route()
	if err := l.conn.Resume(p.socket, bypass, theirs); err != nil {
		if errors.Is(err, tcp.ErrProtocol) {
			l.fail(err)
		}
		if socket.OutOfDescriptors(err) {
			socket.NoteShortage(err)
			return socket.Shortage(err)
		}
		return err
	}
	l.stream, p.stream = p.stream, nil
	if l.state != Connecting {
		l.stats.Recoveries++
	}
	switch moved := l.state != Connecting && !route.equal(l.route); {
	case moved:
		l.stats.Failovers++
		l.log(slog.LevelWarn, "tutti: a link has changed its path", "from", l.route, "to", route, "cause", errors.Join(cmp.Or(l.cause, errPeerMoved), p.lacks))
	case l.state == Connecting && p.lacks != nil:
		l.set.warnOfRails.Do(func() {
			l.log(slog.LevelWarn, "tutti: a link does not use every RDMA port", "path", route, "unused", p.lacks)
		})
	}
	if l.cause, l.obstacle, l.nextImprovement, l.sinceResume = nil, nil, firstImprovement, 0; l.setbacks >= maxSetbacks {
		l.nextImprovement = rarestImprovement
	}
	next := Ready
	if !l.leftAt.IsZero() {
		next = Unlinking
	}
	if l.route, l.strike, l.ticks = route, (inject.Strike{}), 0; !l.enter(next) {
		l.wake() // it was there already, on the connection that the peer gave up
	}
	return nil
}
