package link

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/port"
	"github.com/tutti-ccl/tutti/internal/transport/tcp"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// The first connection and every later one begin alike. Either end may dial, and
// sends a request. The other gives up any connection that it has, and answers.
// If both dial at once, the lower rank's request is the one granted.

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
	var ctx context.Context
	if l.state == Connecting {
		ctx, l.stopReaching = context.WithDeadline(l.set.life, l.began.Add(l.set.Limit))
	} else {
		ctx, l.stopReaching = context.WithCancel(l.set.life)
	}
	l.set.running.Go(func() {
		_, err := port.Persist(ctx, func() (net.Conn, error) { return nil, l.attempt(ctx) })
		l.mu.Lock()
		defer l.mu.Unlock()
		if err != nil && (ctx.Err() == nil || l.state == Connecting && !errors.Is(ctx.Err(), context.Canceled)) {
			l.fail(err)
		}
	})
}

func (l *Link) lastCause() error {
	return fmt.Errorf("lost its link, and could not make it again in %v: %w", l.set.Limit, l.cause)
}

func (l *Link) attempt(reaching context.Context) (err error) {
	// A path that has fallen silent once may do so again, in the middle of an attempt.
	limit := l.set.Limit / 2
	if _, first := reaching.Deadline(); first {
		limit = l.set.Limit
	}
	ctx, cancel := context.WithTimeout(reaching, limit)
	defer cancel()
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if err != nil && reaching.Err() == nil {
			l.cause = err
			l.stats.Retries++
		}
	}()
	if l.set.Faults.Refuses(l.peer) {
		return errInjected
	}
	conn, err := l.set.Dial(ctx, l.peer)
	if err != nil {
		return err
	}
	defer conn.Close()
	asked, needed := l.ask(reaching)
	if !needed {
		return fmt.Errorf("tried %v (too late)", conn.RemoteAddr())
	}
	var got answer
	err = port.Within(ctx, conn, func() error {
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
		err = l.resume(conn, got.At)
	}
	if err != nil {
		return fmt.Errorf("tried %v (%w)", conn.RemoteAddr(), err)
	}
	return nil
}

func (l *Link) ask(reaching context.Context) (_ request, needed bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if reaching.Err() != nil {
		return request{}, false
	}
	l.requested, l.pending = l.requested+1, true
	return request{Number: l.requested, Granted: l.granted, At: l.conn.Suspend()}, true
}

// accept answers a request.
func (l *Link) accept(conn net.Conn, r *request) {
	stale := r.Number <= l.granted || r.Granted < l.used
	crossed := l.pending && l.set.Rank < l.peer && r.Granted < l.requested
	// A link that has closed still answers a peer that lost the confirmation of its unlink.
	granted := !stale && !crossed && (!l.over() || l.conn.Pulse().PeerLeaving)
	a := answer{Granted: granted}
	if granted {
		l.granted, l.pending, a.At = r.Number, false, l.conn.Suspend()
	}
	_ = conn.SetWriteDeadline(time.Now().Add(time.Second)) // a new socket has room for it
	err := wire.Write(conn, &a)
	if !granted || l.over() {
		return
	}
	if err == nil {
		err = l.resume(conn, r.At)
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

func (l *Link) resume(conn net.Conn, theirs tcp.Position) error {
	address := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
	if err := l.conn.Resume(conn.(*net.TCPConn), theirs); err != nil {
		if errors.Is(err, tcp.ErrProtocol) {
			l.fail(err)
		}
		return err
	}
	if l.state != Connecting {
		if l.stats.Recoveries++; address != l.address {
			l.stats.Failovers++
		}
	}
	next := Ready
	if !l.leftAt.IsZero() {
		next = Unlinking
	}
	if l.address, l.strike, l.ticks = address, (inject.Strike{}), 0; !l.enter(next) {
		l.wake() // it was there already, on the connection that the peer gave up
	}
	return nil
}
