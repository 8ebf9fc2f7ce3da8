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

// lifeline tells the death of a remote peer from an outage. It is a TCP connection on which nothing is ever sent,
// so the peer's kernel ends it in an orderly way when the peer dies or drops the link.
// A reset or a refusal may come from a firewall, and proves nothing: the lifeline is then dialed again.
// Heartbeats do not use it. They are frames on the link.
//
// The lifelines of package liveness rest on the same evidence, but serve a pair of processes, and can be revoked for
// one communicator. This one lasts exactly as long as one link, so it needs no messages.
//
// At first it is the connection on which the link was set up. An end that loses that dials one of its own. A forged reset
// may strike one end only, so the orderly end of any of these connections counts. Any goroutine may call the methods.
type lifeline struct {
	peer  *peer
	route wire.Route

	broken atomic.Bool           // this end has lost its own connection
	ended  atomic.Pointer[error] // the proof that the link is over; the first to be found stays

	mu      sync.Mutex // keeps a goroutine from starting once life has ended
	life    context.Context
	end     context.CancelFunc
	running sync.WaitGroup
}

// keepAliveAfter is shorter than the few minutes after which a NAT or a load balancer forgets an idle connection.
const keepAliveAfter = time.Minute

// newLifeline starts to accept the peer's lifeline connections, on a route beside that of the link.
func newLifeline(p *peer, route wire.Route) *lifeline {
	route.Purpose = wire.Lifeline
	l := &lifeline{peer: p, route: route}
	l.life, l.end = context.WithCancel(context.Background())
	p.agent.port.Handle(route, p.agent.secret, func(conn net.Conn, _ wire.Hello) {
		p.reached.Store(true)
		l.runWith(conn, func() {
			if hungUp(l.await(conn)) {
				l.confirmEnd()
			}
		})
	})
	return l
}

// start takes over the connection of the link's setup. Cut says that the setup has already seen it end.
func (l *lifeline) start(conn net.Conn, cut bool) {
	l.runWith(conn, func() {
		if cut {
			_ = conn.Close()
		}
		l.watch(conn)
	})
}

// runWith runs a function that will close a connection, in the background.
// If the lifeline has closed, it just closes the connection.
func (l *lifeline) runWith(conn net.Conn, use func()) {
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

// await waits for a connection to end, closes it, and returns how it ended.
func (l *lifeline) await(conn net.Conn) error {
	tcp := socket.TCPConnOf(conn) // below TLS, since only the kernel's end of the connection counts
	defer tcp.Close()
	defer context.AfterFunc(l.life, func() { _ = tcp.Close() })()
	// If keep-alive cannot be set, a death after a long idle time is still found by the silence limit.
	keepAlive := net.KeepAliveConfig{Enable: true, Idle: keepAliveAfter, Interval: keepAliveAfter}
	_ = tcp.SetKeepAliveConfig(keepAlive)
	_, err := tcp.Read(make([]byte, 1))
	return err
}

// hungUp reports an orderly end, or a connection that start closed because it had been cut.
func hungUp(err error) bool { return errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed) }

// watch waits for the end of the connection that this end relies on.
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
		l.declareEnd(errHungUp)
	}
}

// dial asks whether the peer still has the link. An answer counts as a sign of life, and restores a broken lifeline.
func (l *lifeline) dial() error {
	ctx, cancel := context.WithTimeout(l.life, probeTimeout)
	defer cancel()
	conn, err := socket.Dial(ctx, l.peer.info.dialAt[:1], socket.Target{Secret: l.peer.agent.secret, Route: l.route})
	if err != nil {
		return err
	}
	l.peer.reached.Store(true)
	if l.broken.Swap(false) {
		l.runWith(conn, func() { l.watch(conn) })
		return nil
	}
	// A byte tells the peer that this connection is no lifeline, so that its end means nothing.
	_, _ = conn.Write([]byte{0})
	_ = conn.Close()
	return nil
}

// restore restores a broken lifeline. It is called when the link has got through to the peer, so that the lifeline is
// back before the data flows again.
func (l *lifeline) restore() {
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
			l.checkRejection()
		}
	})
}

// checkRejection is called when something at the peer's address has rejected a probe. It ends the link if that proves to
// be an agent with the secret, which thus does not know the link.
func (l *lifeline) checkRejection() {
	ctx, cancel := context.WithTimeout(l.life, probeTimeout)
	defer cancel()
	_, err := l.peer.incarnationAtAddress(ctx)
	if err == nil {
		l.declareEnd(errUnknownLink)
	}
}

// declareEnd records the proof that the link is over, and wakes the progress thread to act on it.
func (l *lifeline) declareEnd(proof error) {
	l.ended.CompareAndSwap(nil, &proof)
	l.peer.wake()
}

// err returns the proof that the link is over, or nil.
func (l *lifeline) err() error {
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
