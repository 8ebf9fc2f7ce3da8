package inject

import (
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// Gate puts faults in the way of one rank's use of shared memory.
type Gate struct {
	Site
	Wake  func()
	Break func() // fails the communicator, since shared memory has no other path to recover on
}

// turnstile lets numbered calls through, and asks about each only once, however often it is retried.
type turnstile struct {
	*Gate
	peer   int
	asked  uint64 // one more than the last call asked about
	strike Strike
}

func (t *turnstile) open(call uint64) bool {
	if t.asked <= call {
		if t.asked, t.strike = call+1, t.Sending(Shm, t.peer, t.Wake); t.strike.Kind == Reset {
			t.Break()
		}
	}
	return t.strike.Kind != Reset && !t.strike.Holds()
}

// Board returns a board on which faults strike the rounds that this rank publishes in.
func (g *Gate) Board(b transport.Staging, self int) transport.Staging {
	if g.Set == nil {
		return b
	}
	return &board{b, turnstile{Gate: g, peer: NoPeer}, self}
}

type board struct {
	transport.Staging
	gate turnstile
	self int
}

func (b *board) Claim(round uint64) (reader int, free bool) {
	if !b.gate.open(round) {
		return b.self, false
	}
	return b.Staging.Claim(round)
}

// SharedConn is what a connection in shared memory can do.
type SharedConn interface {
	transport.Vectored
	transport.SingleCopier
}

// Conn returns a connection on which faults strike the frames that this rank sends.
func (g *Gate) Conn(c SharedConn, peer int) SharedConn {
	if g.Set == nil {
		return c
	}
	return &conn{SharedConn: c, gate: turnstile{Gate: g, peer: peer}}
}

type conn struct {
	SharedConn
	gate turnstile
	sent uint64
}

func (c *conn) Send(header *wire.Header, payload []byte) bool {
	return c.count(c.gate.open(c.sent) && c.SharedConn.Send(header, payload))
}

func (c *conn) SendParts(header *wire.Header, parts [][]byte) bool {
	return c.count(c.gate.open(c.sent) && c.SharedConn.SendParts(header, parts))
}

func (c *conn) count(sent bool) bool {
	if sent {
		c.sent++
	}
	return sent
}
