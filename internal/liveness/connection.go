package liveness

import (
	"bufio"
	"crypto/rand"
	"io"
	"net"
	"slices"
	"time"

	"github.com/tutti-ccl/tutti/internal/socket"
	"github.com/tutti-ccl/tutti/internal/sys"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// connection is a control connection. It carries a pair of processes' heartbeats, and the messages of all their channels.
type connection struct {
	peer   *peer
	socket net.Conn
	stream io.ReadWriter // the socket, in its cheapest form
	dialed bool          // by this process

	challenge      []byte
	theirChallenge []byte        // nil until the first frame has come
	heardAt        time.Duration // on the peer's clock

	channels map[*channel]*attachment
	queued   []byte        // encoded frames, which go before the messages that are due
	due      []*channel    // those whose Handlers have a message to compose
	wake     chan struct{} // holds a value when the writer has work
}

// attachment is a channel's state on one connection.
type attachment struct {
	open bool // the other end has proved the secret; until then this end has only asked
	due  bool // the channel is in the connection's list
}

// addConnection starts to use a control connection, and opens the watched channels on it.
func (p *peer) addConnection(s net.Conn, dialed bool) {
	if p.closed() {
		_ = s.Close()
		return
	}
	for _, old := range p.connections {
		if old.dialed == dialed {
			_ = old.socket.Close() // its dialer has given up on it
			p.disrupted = true
		}
	}
	conn := &connection{
		peer: p, socket: s, stream: cheapestStream(s), dialed: dialed, challenge: []byte(rand.Text()),
		channels: make(map[*channel]*attachment), wake: make(chan struct{}, 1),
	}
	p.connections = append(p.connections, conn)
	p.wasConnected, p.settled = true, false
	conn.queue(&frame{Kind: challengeFrame, Payload: conn.challenge})
	for _, c := range p.channels {
		p.tickAtLeastEvery(c.endpoint.config.Interval)
		if c.watched {
			conn.requestOpen(c)
			c.noteChange()
		}
	}
	ended := make(chan struct{})
	go conn.write(ended)
	go conn.read(ended)
}

func cheapestStream(s net.Conn) io.ReadWriter {
	if plain, ok := s.(*net.TCPConn); ok {
		if raw, err := plain.SyscallConn(); err == nil {
			return sys.RawSocket{RawConn: raw}
		}
	}
	return s
}

// removeConnection forgets a connection that has ended, and dials again at once. That is how a death is found in milliseconds.
func (p *peer) removeConnection(conn *connection) {
	p.connections = slices.DeleteFunc(p.connections, func(other *connection) bool { return other == conn })
	p.disrupted, p.settled = true, false
	for c := range conn.channels {
		conn.detach(c)
		c.noteChange()
	}
	for _, c := range p.channels {
		p.connectFor(c)
	}
}

func (conn *connection) isOpen(c *channel) bool {
	a := conn.channels[c]
	return a != nil && a.open
}

func (conn *connection) detach(c *channel) {
	if conn.isOpen(c) {
		c.heardAt = max(c.heardAt, conn.heardAt)
	}
	delete(conn.channels, c)
}

func (conn *connection) queue(f *frame) {
	conn.queued = wire.Append(conn.queued, f)
	conn.wakeWriter()
}

var heartbeat = wire.Append(nil, &frame{Kind: heartbeatFrame})

func (conn *connection) queueHeartbeat() {
	if len(conn.queued) == 0 { // any other frame will do as well
		conn.queued = append(conn.queued, heartbeat...)
		conn.wakeWriter()
	}
}

// markDue has the writer send a channel's message. Calls that come before it is composed get one message between them.
func (conn *connection) markDue(c *channel) {
	if a := conn.channels[c]; a != nil && a.open && !a.due {
		a.due = true
		conn.due = append(conn.due, c)
		conn.wakeWriter()
	}
}

func (conn *connection) wakeWriter() {
	select {
	case conn.wake <- struct{}{}:
	default:
	}
}

// write is the writer's goroutine. It leaves a broken connection to the reader, which may have a goodbye still to read.
func (conn *connection) write(ended <-chan struct{}) {
	var encoded []byte
	var due []*channel
	var versions []uint64
	message := frame{Kind: messageFrame}
	for {
		select {
		case <-conn.wake:
		case <-ended:
			return
		}
		encoded, due = conn.takeWork(encoded[:0], due[:0])
		versions = versions[:0]
		for _, c := range due {
			var version uint64
			message.From, message.To = c.local, c.remote
			message.Payload, version = c.handler.Compose(c.rank, message.Payload[:0])
			encoded = wire.Append(encoded, &message)
			versions = append(versions, version)
		}
		if len(encoded) == 0 {
			continue
		}
		if _, err := conn.stream.Write(encoded); err != nil {
			return
		}
		for i, c := range due {
			c.handler.Written(c.rank, versions[i])
		}
		clear(due) // so that a closed communicator can be collected
	}
}

// takeWork appends the queued frames and the channels that are due to the writer's own lists.
func (conn *connection) takeWork(encoded []byte, due []*channel) ([]byte, []*channel) {
	mu.Lock()
	defer mu.Unlock()
	encoded = append(encoded, conn.queued...)
	conn.queued = conn.queued[:0]
	for _, c := range conn.due {
		if a := conn.channels[c]; a != nil && a.due {
			a.due = false
			due = append(due, c)
		}
	}
	clear(conn.due)
	conn.due = conn.due[:0]
	return encoded, due
}

// read is the reader's goroutine.
func (conn *connection) read(ended chan<- struct{}) {
	reader := bufio.NewReaderSize(conn.stream, 512)
	heard := false
	var f frame
	for wire.Read(reader, &f) == nil {
		heard = true
		if c := conn.receive(&f); c != nil {
			c.handler.Receive(c.rank, f.Payload)
		}
	}
	close(ended)
	_ = conn.socket.Close()
	if !heard {
		socket.Sleep(conn.peer.ctx, time.Millisecond) // a process that is closing drops connections as fast as they come
	}
	mu.Lock()
	defer unlockAndNotify()
	conn.peer.removeConnection(conn)
}

// receive acts on a frame. If that is a message, it returns the channel whose Handler is to get it.
func (conn *connection) receive(f *frame) *channel {
	mu.Lock()
	defer unlockAndNotify()
	p := conn.peer
	if p.closed() {
		return nil
	}
	p.hear(conn)
	c := p.channels[f.channelID()]
	switch f.Kind {
	case challengeFrame:
		conn.receiveChallenge(f.Payload)
	case openFrame, openedFrame:
		conn.receiveOpen(f)
	case closedFrame:
		if c != nil {
			conn.detach(c)
			p.refuse(c, errRankClosed)
		}
	case wantLifelineFrame:
		p.owesTheirs, p.settled = true, false
		p.makeLifelines()
	case messageFrame:
		if conn.isOpen(c) {
			return c
		}
	}
	return nil
}
