package inject

import (
	"github.com/tutti-ccl/tutti/internal/inject/rule"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// wholeHost is the peer of a call that concerns all the ranks of a host, which no rule with a peer selects.
const wholeHost = -1

// RefuseShm counts a mapping of shared memory, and returns ErrInjected if the rank is to do as if that had failed.
func (s Site) RefuseShm() error {
	if s.Set == nil {
		return nil
	}
	return s.refusal(kind.Shm, wholeHost, 0)
}

// Shm wraps one rank's use of shared memory.
type Shm struct {
	Site
	Wake  func() // has the rank try again, once a stall or a delay has passed
	Break func() // fails the communicator after a reset, since shared memory has no other path to recover on
}

// gate lets numbered calls through. It consults the rules only once about each, however often that is retried.
type gate struct {
	*Shm
	peer   int
	asked  uint64 // one more than the last call that the rules were consulted about
	strike rule.Strike
}

func (g *gate) open(call uint64) bool {
	if g.asked <= call {
		g.asked = call + 1
		g.strike = g.sending(kind.Shm, g.peer, g.Wake)
		if g.strike.Fault == rule.Reset {
			g.Break()
		}
	}
	return g.strike.Fault != rule.Reset && !g.strike.Holds()
}

// Staging returns a staging buffer on which faults strike the rounds that this rank publishes in. Self is its place on the host.
func (s *Shm) Staging(inner transport.Staging, self int) transport.Staging {
	if s.Set == nil {
		return inner
	}
	return &staging{inner, gate{Shm: s, peer: wholeHost}, self}
}

type staging struct {
	transport.Staging
	gate gate
	self int
}

func (s *staging) Claim(round uint64) (reader int, free bool) {
	if !s.gate.open(round) {
		return s.self, false
	}
	return s.Staging.Claim(round)
}

// Offers returns offers on which faults strike each zero-copy call, after the ranks have made their offers and before this one reads.
func (s *Shm) Offers(inner transport.Offers, self int) transport.Offers {
	if s.Set == nil {
		return inner
	}
	return &offers{Offers: inner, gate: gate{Shm: s, peer: wholeHost}, self: self}
}

type offers struct {
	transport.Offers
	gate  gate
	self  int
	calls uint64 // that have been zero-copy
}

func (o *offers) Settle() (all *transport.Mapped, awaited int) {
	all, awaited = o.Offers.Settle()
	switch {
	case all == nil:
	case o.gate.open(o.calls):
		o.calls++
	default:
		return nil, o.self
	}
	return all, awaited
}

// ShmConn is what a connection in shared memory can do.
type ShmConn interface {
	transport.Vectored
	transport.SingleCopier
}

// Conn returns a connection on which faults strike the frames that this rank sends.
func (s *Shm) Conn(inner ShmConn, peer int) ShmConn {
	if s.Set == nil {
		return inner
	}
	return &shmConn{ShmConn: inner, gate: gate{Shm: s, peer: peer}}
}

type shmConn struct {
	ShmConn
	gate gate
	sent uint64 // frames
}

func (c *shmConn) Send(header *wire.Header, payload []byte) bool {
	return c.count(c.gate.open(c.sent) && c.ShmConn.Send(header, payload))
}

func (c *shmConn) SendParts(header *wire.Header, parts [][]byte) bool {
	return c.count(c.gate.open(c.sent) && c.ShmConn.SendParts(header, parts))
}

func (c *shmConn) count(sent bool) bool {
	if sent {
		c.sent++
	}
	return sent
}
