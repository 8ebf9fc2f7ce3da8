package link

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/transport/tcp"
	"github.com/tutti-ccl/tutti/internal/wire"
)

var (
	errUnlinked = errors.New("the peer has closed the link")
	errSilent   = errors.New("the connection fell silent")
	errStalled  = errors.New("the network stopped acknowledging data")
)

// Conn is what Config.Ready is given: a *Link, or a wrapper around one.
type Conn interface {
	transport.Socket
	transport.Vectored
	transport.ZeroCopier
	Delivered() bool
	Info() Info
	ReadRemote(into transport.Registration, from *transport.RemoteMemory, pieces []memory.Piece) (*RemoteRead, error)
}

// Link is one rank's end of a link. It implements Conn.
type Link struct {
	set     *Set
	peer    int
	settled chan struct{} // closed when the link leaves the state Connecting

	// mu guards all that follows.
	mu          sync.Mutex
	state       State
	err         error     // why the link is closed or has failed
	conn        *tcp.Conn // holds the frames in flight, from one connection to the next
	released    uint64    // what Flush last returned
	began       time.Time // when the link began to connect
	unlinkBegan time.Time // zero until it begins to unlink
	stats       Stats

	connections uint64           // how many the link has had, which is also the number of the latest
	stream      transport.Stream // of the latest connection; nil if that is plain TCP
	route       route            // of the latest connection
	cause       error            // why the last connection ended
	dialErr     error            // why the last attempt at another failed
	stopDialing context.CancelFunc

	negotiation
	watch
	searches
}

// MaxPayload implements transport.Conn.
func (l *Link) MaxPayload() int { return tcp.MaxPayload }

// Send implements transport.Conn.
func (l *Link) Send(header *wire.Header, payload []byte) bool {
	return l.SendParts(header, [][]byte{payload})
}

// SendParts implements transport.Vectored.
func (l *Link) SendParts(header *wire.Header, parts [][]byte) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.connected() || !l.conn.SendParts(header, parts) {
		return false
	}
	l.noteUse()
	return true
}

// Flush implements transport.Conn.
func (l *Link) Flush() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.over() {
		l.released = l.conn.Flush()
	}
	return l.released
}

// Peek implements transport.Conn.
func (l *Link) Peek() (*wire.Header, int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.connected() {
		return nil, 0
	}
	header, size := l.conn.Peek()
	if header == nil {
		l.checkConnection()
		return nil, 0
	}
	l.noteUse()
	return header, size
}

// Read implements transport.Conn.
func (l *Link) Read(dst []byte) (int, bool) { return l.ReadParts([][]byte{dst}) }

// ReadParts implements transport.Vectored.
func (l *Link) ReadParts(parts [][]byte) (int, bool) {
	return l.read(func() (int, bool) { return l.conn.ReadParts(parts) })
}

// read reads from the connection, if there is one.
func (l *Link) read(from func() (int, bool)) (int, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.connected() {
		return 0, false
	}
	l.noteUse()
	moved, done := from()
	if !done {
		l.checkConnection()
	}
	return moved, done
}

// ReleaseBuffers implements transport.Vectored.
func (l *Link) ReleaseBuffers() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conn.ReleaseBuffers()
}

// Interest implements transport.Socket. A link that has no connection has no descriptor, and calls Config.Wake when it has one again.
func (l *Link) Interest() (int, int16) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.connected() {
		return -1, 0
	}
	return l.conn.Interest()
}

// Err implements transport.Conn. A lost connection is no error, unless the link cannot make another.
func (l *Link) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// Connection returns the number and the transport of the link's present connection. The number is 0 while there is none.
func (l *Link) Connection() (uint64, kind.Kind) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.connected() {
		return 0, l.route.transport
	}
	return l.connections, l.route.transport
}

// Reset drops the link's present connection, with whatever is in flight on it, and so starts a recovery.
func (l *Link) Reset(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.connected() {
		l.lose(cause)
	}
}

func (l *Link) checkConnection() {
	if err := l.conn.Err(); err != nil {
		l.lose(err)
	}
}

// lose handles the end of a connection: the link recovers, unless the peer broke the protocol or the link was ending anyway.
func (l *Link) lose(cause error) {
	l.cause = cause
	switch {
	case errors.Is(cause, tcp.ErrProtocol):
		l.fail(cause)
	case l.conn.Progress().PeerLeaving || l.conn.Drained():
		l.close(true, errUnlinked)
	default:
		if l.enter(Recovering) {
			l.log(slog.LevelDebug, "tutti: link lost its connection", "cause", cause)
		}
	}
}

// Drain implements transport.Conn. It is the handshake of an unlink: this end
// announces its end behind all that it has sent, and the peer confirms that.
func (l *Link) Drain() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.beginUnlink()
	if l.connected() {
		l.conn.Drain()
		l.noteUse()
	}
	return l.conn.Drained() || errors.Is(l.err, errUnlinked)
}

// BeginUnlink is the part of Drain that sends nothing.
func (l *Link) BeginUnlink() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.beginUnlink()
}

func (l *Link) beginUnlink() {
	if !l.unlinkBegan.IsZero() {
		return
	}
	l.unlinkBegan = time.Now()
	if l.state == Ready {
		l.enter(Unlinking)
	}
}

// Delivered reports whether the peer can get all the data that was sent to it, even if the link is closed now.
func (l *Link) Delivered() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.conn.Delivered()
}

// Close implements transport.Conn. Unless either end has drained the link, it is a forced unlink, which is local.
func (l *Link) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.close(l.conn.Drained() || l.conn.Progress().PeerLeaving, net.ErrClosed)
}

func (l *Link) close(orderly bool, err error) {
	final := l.state
	if !l.enter(Closed) {
		return
	}
	if l.err == nil {
		l.err = err
	}
	if l.unlinkBegan.IsZero() {
		l.unlinkBegan = time.Now()
	}
	if l.stats.Link.Successes > 0 {
		l.stats.Unlink.Record(orderly, l.unlinkBegan)
	}
	l.conn.Close()
	l.log(slog.LevelDebug, "tutti: link closed", "state", final, "orderly", orderly, "stats", l.currentStats())
}

// wake has the link's user call it, for news that its descriptor would not show.
func (l *Link) wake() { l.set.Wake(l.peer) }

// log leaves the work to another goroutine, since a handler may block, or ask for this very link's statistics.
func (l *Link) log(level slog.Level, message string, args ...any) {
	if log := l.set.Log; log.Enabled(context.Background(), level) {
		l.set.running.Go(func() {
			log.Log(context.Background(), level, message, append([]any{"rank", l.set.Rank, "peer", l.peer}, args...)...)
		})
	}
}
