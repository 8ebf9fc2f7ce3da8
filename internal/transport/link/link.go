// Package link keeps a rank's links to other hosts. A link outlives its
// connections: when one breaks or falls silent, both ends make another, tell each
// other how far they had got, and go on from there.
package link

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tutti-ccl/tutti/internal/inject"
	"github.com/tutti-ccl/tutti/internal/transport/tcp"
	"github.com/tutti-ccl/tutti/internal/transport/verbs"
	"github.com/tutti-ccl/tutti/internal/wire"
)

var (
	errUnlinked = errors.New("the peer has closed the link")
	errSilent   = errors.New("the connection fell silent")
)

// Link implements transport.Socket and transport.Scatterer. While it recovers it is merely a connection on
// which nothing moves. No step under its lock blocks: goroutines do the dialing.
type Link struct {
	set     *Set
	peer    int
	wake    func()
	began   time.Time
	settled chan struct{} // closed when it is no longer connecting

	mu       sync.Mutex
	state    State
	err      error // why it is over
	conn     *tcp.Conn
	stream   *verbs.Stream // of the latest connection, if it has one
	route    route         // of the latest connection
	released uint64
	leftAt   time.Time // when it began to unlink
	strike   inject.Strike
	stats    Stats

	negotiation
	watch
	stopReaching context.CancelFunc
	cause        error // why its last connection ended
	obstacle     error // why the last attempt at another failed
}

// MaxPayload implements transport.Conn.
func (l *Link) MaxPayload() int { return tcp.MaxPayload }

// Send implements transport.Conn.
func (l *Link) Send(header *wire.Header, payload []byte) bool {
	return l.SendParts(header, [][]byte{payload})
}

// SendParts implements transport.Scatterer.
func (l *Link) SendParts(header *wire.Header, parts [][]byte) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.connected() || !l.conn.SendParts(header, parts) {
		return false
	}
	switch strike := l.set.Faults.Sending(l.route.transport, l.peer, l.wake); {
	case strike.Kind == inject.Reset:
		l.conn.Flush()
		l.lose(inject.ErrInjected)
	case strike.Kind != "" && !l.strike.Holds():
		l.strike = strike
	}
	return true
}

// Flush implements transport.Conn.
func (l *Link) Flush() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.over() && !l.strike.Holds() {
		l.released = l.conn.Flush()
	}
	return l.released
}

func (l *Link) stalled() bool { return l.strike.Holds() && l.strike.Kind == inject.Stall }

// Peek implements transport.Conn.
func (l *Link) Peek() (*wire.Header, int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.connected() || l.stalled() {
		return nil, 0
	}
	header, size := l.conn.Peek()
	if header == nil {
		l.check()
	}
	return header, size
}

// Read implements transport.Conn.
func (l *Link) Read(dst []byte) (int, bool) { return l.ReadParts([][]byte{dst}) }

// ReadParts implements transport.Scatterer.
func (l *Link) ReadParts(parts [][]byte) (int, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.connected() || l.stalled() {
		return 0, false
	}
	moved, done := l.conn.ReadParts(parts)
	if !done {
		l.check()
	}
	return moved, done
}

// ReleaseBuffers implements transport.Scatterer.
func (l *Link) ReleaseBuffers() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conn.ReleaseBuffers()
}

func (l *Link) check() {
	if err := l.conn.Err(); err != nil {
		l.lose(err)
	}
}

// lose handles the end of a connection.
func (l *Link) lose(cause error) {
	switch l.cause, l.strike = cause, (inject.Strike{}); {
	case errors.Is(cause, tcp.ErrProtocol):
		l.fail(cause)
	case l.conn.Pulse().PeerLeaving || l.conn.Drained():
		l.close(true, errUnlinked)
	case l.enter(Recovering):
		l.log(slog.LevelDebug, "tutti: link lost its connection", "cause", cause)
	}
}

// Interest implements transport.Socket.
func (l *Link) Interest() (int, int16) {
	l.mu.Lock()
	defer l.mu.Unlock()
	fd, events := l.conn.Interest()
	switch {
	case !l.connected() || l.stalled():
		return -1, 0
	case l.strike.Holds():
		return fd, unix.POLLIN
	}
	return fd, events
}

// Err implements transport.Conn.
func (l *Link) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// Drain implements transport.Conn. It is the handshake of an unlink: this end
// announces, behind all that it has sent, and the peer confirms.
func (l *Link) Drain() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.leftAt.IsZero() {
		if l.leftAt = time.Now(); l.state == Ready {
			l.enter(Unlinking)
		}
	}
	if l.connected() && !l.strike.Holds() {
		l.conn.Drain()
	}
	return l.conn.Drained() || errors.Is(l.err, errUnlinked)
}

// Delivered reports whether the peer can get all the data that was sent to it, even if the link is closed now.
func (l *Link) Delivered() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.conn.Delivered()
}

// Close implements transport.Conn. Unless either end has settled, it is a forced unlink, which is local.
func (l *Link) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.close(l.conn.Drained() || l.conn.Pulse().PeerLeaving, net.ErrClosed)
}

func (l *Link) close(orderly bool, err error) {
	final := l.state
	if !l.enter(Closed) {
		return
	}
	if l.err == nil {
		l.err = err
	}
	if l.leftAt.IsZero() {
		l.leftAt = time.Now()
	}
	if l.stats.Link.Successes > 0 {
		l.stats.Unlink.Record(orderly, l.leftAt)
	}
	l.conn.Close()
	l.log(slog.LevelDebug, "tutti: link closed", "state", final, "orderly", orderly, "stats", l.count())
}

// log leaves the work to another goroutine, since a handler may block, or ask for this very link's statistics.
func (l *Link) log(level slog.Level, message string, args ...any) {
	if log := l.set.Log; log.Enabled(context.Background(), level) {
		l.set.running.Go(func() {
			log.Log(context.Background(), level, message, append([]any{"rank", l.set.Rank, "peer", l.peer}, args...)...)
		})
	}
}
