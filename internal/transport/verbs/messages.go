package verbs

import (
	"fmt"
	"net/netip"

	"github.com/tutti-ccl/tutti/internal/wire"
)

// These are the messages with which two ends negotiate a stream. Both send each one at the same step.

// greeting is one end's ring and its ports.
type greeting struct {
	Ring     uint64 // the address of its table of offers, which the incoming ring follows
	RingSize int
	Ports    []portFacts
	MinGrade int
	Urgent   bool
	Trouble  string // why it has no ports, or lacks one of its own
}

// portFacts is what an end tells of one of its ports.
type portFacts struct {
	Name               string
	Gbps               int
	GID                [16]byte
	LID                uint16
	Ethernet, Up, Slow bool
	Own, Taken         bool // as in topo.Assignment
}

func (g *greeting) Fields(c *wire.Codec) {
	wire.Number(c, &g.Ring)
	wire.Number(c, &g.RingSize)
	wire.Number(c, &g.MinGrade)
	c.Bool(&g.Urgent)
	c.String(&g.Trouble)
	wire.List(c, &g.Ports, func(c *wire.Codec, p *portFacts) {
		gid := p.GID[:]
		c.Bytes(&gid)
		copy(p.GID[:], gid)
		c.String(&p.Name)
		wire.Number(c, &p.Gbps)
		wire.Number(c, &p.LID)
		for _, flag := range [...]*bool{&p.Ethernet, &p.Up, &p.Slow, &p.Own, &p.Taken} {
			c.Bool(flag)
		}
		c.Require(p.Gbps > 0 || !p.Up)
	})
	c.Require(g.Ports == nil || g.RingSize >= minRing && g.RingSize&(g.RingSize-1) == 0)
}

// endpoint is how to reach one end of a rail. The port is not sent again, since it is known from the greeting.
type endpoint struct {
	port                portFacts
	MTU, Pair, PSN, Key uint64
	Reads               uint64 // that may be in flight
	NeedsGRH            bool   // the port takes only packets with a global route header, as under SR-IOV
}

func (e endpoint) String() string {
	return fmt.Sprintf("%s (%v, queue pair %d)", e.port.Name, netip.AddrFrom16(e.port.GID).Unmap(), e.Pair)
}

// endpoints has an entry for each of a round's candidates. It is zero if this end could not open the rail.
type endpoints struct{ List []endpoint }

func (e *endpoints) Fields(c *wire.Codec) {
	wire.List(c, &e.List, func(c *wire.Codec, e *endpoint) {
		for _, number := range [...]*uint64{&e.MTU, &e.Pair, &e.PSN, &e.Key, &e.Reads} {
			wire.Number(c, number)
		}
		c.Bool(&e.NeedsGRH)
	})
}

// outcome says which of a round's candidates have passed a step at one end.
type outcome struct {
	Passed  []bool
	Trouble string // what is wrong with the others
	HasTime bool   // for another round
}

func (o *outcome) Fields(c *wire.Codec) {
	wire.List(c, &o.Passed, (*wire.Codec).Bool)
	c.String(&o.Trouble)
	c.Bool(&o.HasTime)
}
