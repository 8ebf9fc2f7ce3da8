package socket

import (
	"container/list"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/wire"
)

const (
	// handshakeLimit and maxPending bound what connections that prove nothing can hold.
	handshakeLimit = 10 * time.Second
	maxPending     = 384
	// handshakeGrace is how long such a connection keeps its descriptor when the process is out of them.
	// A member of the job needs far less.
	handshakeGrace = 250 * time.Millisecond
)

// Handler takes over a connection, on a goroutine of the connection's own.
type Handler func(conn net.Conn, hello wire.Hello)

// endpoint is what a route leads to.
type endpoint struct {
	secret  wire.Secret
	handler Handler
}

// pendingConn is a connection that has yet to prove its secret.
type pendingConn struct {
	net.Conn
	came time.Time
}

// Port accepts connections, and hands those that prove their secret to their route's handler.
type Port struct {
	listeners []net.Listener
	accepting sync.WaitGroup

	mu      sync.Mutex
	routes  map[wire.Route]endpoint // guarded by mu
	pending list.List               // of pendingConn, oldest first; guarded by mu

	key   string // in shared, if it is there
	users int    // guarded by shared's lock
}

func serve(listeners ...net.Listener) *Port {
	p := &Port{listeners: listeners, routes: make(map[wire.Route]endpoint), users: 1}
	for _, listener := range listeners {
		p.accepting.Go(func() { p.accept(listener) })
	}
	return p
}

// Handle opens a route.
func (p *Port) Handle(route wire.Route, secret wire.Secret, handler Handler) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.routes[route] = endpoint{secret, handler}
}

// Unhandle closes a route. A connection that is under way may still reach its handler.
func (p *Port) Unhandle(route wire.Route) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.routes, route)
}

// accept takes a listener's connections. When too many are pending, or descriptors run out, it drops the oldest pending one.
func (p *Port) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		NoteShortage(err)
		p.mu.Lock()
		if oldest := p.pending.Front(); oldest != nil {
			if p.pending.Len() >= maxPending || err != nil && time.Since(oldest.Value.(pendingConn).came) > handshakeGrace {
				_ = p.pending.Remove(oldest).(pendingConn).Close() // a member would try again
			}
		}
		if err == nil {
			go p.admit(conn, p.pending.PushBack(pendingConn{conn, time.Now()}))
		}
		p.mu.Unlock()
		if err != nil {
			time.Sleep(10 * time.Millisecond) // out of descriptors, most likely
		}
	}
}

// admit authenticates a connection, waits until its dialer commits to it, and runs its handler.
func (p *Port) admit(conn net.Conn, entry *list.Element) {
	markAccepted(conn)
	paceIfRemote(conn)
	_ = conn.SetDeadline(time.Now().Add(handshakeLimit))
	var chosen endpoint
	hello, err := wire.Admit(conn, func(route wire.Route) (wire.Secret, bool) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if route.Purpose == wire.ChildRendezvous || route.Purpose == wire.Lifeline {
			route.Epoch = 0 // one handler serves all children, or all lifelines
		}
		chosen = p.routes[route]
		return chosen.secret, chosen.handler != nil
	})
	p.mu.Lock()
	p.pending.Remove(entry)
	p.mu.Unlock()
	if err == nil {
		conn, err = startTLS(conn, chosen.secret, false)
	}
	if err == nil {
		_, err = io.ReadFull(conn, make([]byte, len(commit)))
	}
	if err != nil || conn.SetDeadline(time.Time{}) != nil {
		_ = conn.Close()
		return
	}
	chosen.handler(conn, hello)
}

// Close gives up one use of the port. The last closes it, but not the connections that handlers hold.
func (p *Port) Close() {
	shared.Lock()
	defer shared.Unlock()
	p.users--
	if p.users > 0 {
		return
	}
	delete(shared.ports, p.key)
	for _, listener := range p.listeners {
		_ = listener.Close()
	}
	p.accepting.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	for entry := p.pending.Front(); entry != nil; entry = entry.Next() {
		_ = entry.Value.(pendingConn).Close()
	}
}
