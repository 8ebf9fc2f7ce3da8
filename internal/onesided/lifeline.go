package onesided

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// lifeline tells the death of a peer on another host from an outage. It is a connection on which nothing
// is ever sent, so the peer's kernel ends it in an orderly way when the peer dies or drops the link.
// A reset or a refusal may come from a firewall, and proves nothing: the lifeline is then dialed anew.
//
// At first it is the connection on which the agents met. An end that loses that dials one of its own. A forged reset may
// strike one end only, so the orderly end of any of these connections counts. Any goroutine may call the methods.
type lifeline struct {
	peer  *peer
	route wire.Route

	broken atomic.Bool           // this end has lost its own connection
	ended  atomic.Pointer[error] // the proof that the link is over

	mu      sync.Mutex // keeps a goroutine from starting once life has ended
	life    context.Context
	end     context.CancelFunc
	running sync.WaitGroup
}

// keepAliveAfter is shorter than the few minutes after which a NAT or a load balancer forgets an idle connection.
const keepAliveAfter = time.Minute

// newLifeline opens a route for the lifeline, beside that of the link.
func newLifeline(p *peer, route wire.Route) *lifeline {
	route.Purpose = wire.Lifeline
	l := &lifeline{peer: p, route: route}
	l.life, l.end = context.WithCancel(context.Background())
	p.agent.port.Handle(route, p.agent.secret, func(conn net.Conn, _ wire.Hello) {
		p.reached.Store(true)
		l.own(conn, func() {
			if hungUp(l.await(conn)) {
				l.confirmEnd()
			}
		})
	})
	return l
}

// start takes over the meeting's connection. Cut says that the meeting has already seen it end.
func (l *lifeline) start(conn net.Conn, cut bool) {
	l.own(conn, func() {
		if cut {
			_ = conn.Close()
		}
		l.watch(conn)
	})
}

// own runs a function that will close a connection, or closes it now if it is too late for that.
func (l *lifeline) own(conn net.Conn, use func()) {
	if !l.spawn(use) {
		_ = conn.Close()
	}
}

func (l *lifeline) spawn(work func()) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.life.Err() != nil {
		return false
	}
	l.running.Go(work)
	return true
}

// await returns how a connection ends, and closes it.
func (l *lifeline) await(conn net.Conn) error {
	if sealed, ok := conn.(*wire.TLSConn); ok {
		conn = sealed.Socket()
	}
	defer conn.Close()
	defer context.AfterFunc(l.life, func() { _ = conn.Close() })()
	// Without this, a death after a long idle time is still found by the silence limit.
	_ = conn.(*net.TCPConn).SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: keepAliveAfter, Interval: keepAliveAfter})
	_, err := conn.Read(make([]byte, 1))
	return err
}

// hungUp reports an orderly end, or a meeting's connection that was closed when it was cut.
func hungUp(err error) bool { return errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed) }

// watch follows this end's own connection.
func (l *lifeline) watch(conn net.Conn) {
	err := l.await(conn)
	l.broken.Store(true)
	if hungUp(err) {
		l.confirmEnd()
	}
}

// confirmEnd ends the link unless the peer still answers for it, since a proxy may close an idle connection too.
func (l *lifeline) confirmEnd() {
	if l.dial() != nil {
		l.conclude(errHungUp)
	}
}

// dial asks whether the peer still has the link. An answer counts as a sign of life, and mends a broken lifeline.
func (l *lifeline) dial() error {
	ctx, cancel := context.WithTimeout(l.life, inquestLimit)
	defer cancel()
	conn, err := socket.Dial(ctx, l.peer.card.at[:1], socket.Target{Secret: l.peer.agent.secret, Route: l.route})
	if err != nil {
		return err
	}
	l.peer.reached.Store(true)
	if l.broken.Swap(false) {
		l.own(conn, func() { l.watch(conn) })
		return nil
	}
	// A byte tells the peer that this connection is no lifeline, so that its end means nothing.
	_, _ = conn.Write([]byte{0})
	_ = conn.Close()
	return nil
}

// mend is called when the link has got through to the peer, so that a lifeline is back before the data flows again.
func (l *lifeline) mend() {
	l.peer.reached.Store(true)
	if l.broken.Load() {
		_ = l.dial() // the next heartbeat tries again
	}
}

// probe dials the peer in the background. Probes may overlap, so the end of
// an outage is noticed at the next one, however long TCP waits to send anything again.
func (l *lifeline) probe() {
	l.spawn(func() {
		if errors.Is(l.dial(), wire.ErrUnauthenticated) {
			l.askStranger()
		}
	})
}

// askStranger ends the link if whatever has turned a probe away proves to be an agent with the secret.
func (l *lifeline) askStranger() {
	ctx, cancel := context.WithTimeout(l.life, inquestLimit)
	defer cancel()
	_, err := l.peer.successor(ctx)
	if err == nil {
		l.conclude(errDisowned)
	}
}

func (l *lifeline) conclude(proof error) {
	l.ended.CompareAndSwap(nil, &proof)
	l.peer.wake()
}

// verdict returns the proof that the link is over, or nil.
func (l *lifeline) verdict() error {
	proof := l.ended.Load()
	if proof == nil {
		return nil
	}
	return *proof
}

// close closes the route first, so that a peer that sees its connection end cannot get another.
func (l *lifeline) close() {
	l.peer.agent.port.Unhandle(l.route)
	l.mu.Lock()
	l.end()
	l.mu.Unlock()
	l.running.Wait()
}
