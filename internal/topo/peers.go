package topo

import (
	"net/netip"
	"time"

	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// PeerInfo is what a rank tells the others about itself.
type PeerInfo struct {
	Token       uint64 // a random number that names its routes
	Incarnation wire.Incarnation
	Name        string           // the name of its host, for messages to people
	Addresses   []netip.AddrPort // where it listens, best first

	Machine uint64 // identifies its kernel
	Network uint64 // identifies its kernel and network namespace
	Host    uint64 // identifies those and its host ID; 0 if it cannot share memory
	GPU     []byte // describes its GPU; empty unless it has one

	Transports kind.Set       // those between hosts that it can use
	Missing    []kind.Missing // those that it is allowed, but cannot use

	Cores      []byte // its CPU affinity mask, as a big-endian number
	Quota      int    // its cgroup's CPU limit in thousandths of a core, or 0
	QuotaGroup uint64 // identifies the cgroup whose processes share that limit

	// These are the rank's own settings. Each rank settles the communicator's from those of all.
	Silence      time.Duration
	SilenceIsSet bool // by the user
	Repairable   bool
	Strict       bool
	Reproducible bool
	SingleCopy   bool
	Algorithm    string
	ChunkSize    int
}

// Fields implements wire.Message.
func (p *PeerInfo) Fields(c *wire.Codec) {
	wire.Number(c, &p.Token)
	wire.Number(c, &p.Incarnation)
	c.String(&p.Name)
	wire.List(c, &p.Addresses, func(c *wire.Codec, address *netip.AddrPort) {
		encoded, _ := address.MarshalBinary()
		c.Bytes(&encoded)
		if !address.IsValid() {
			c.Require(address.UnmarshalBinary(encoded) == nil)
		}
	})
	c.Require(len(p.Addresses) > 0)
	wire.Number(c, &p.Machine)
	wire.Number(c, &p.Network)
	wire.Number(c, &p.Host)
	wire.Number(c, &p.Transports)
	wire.List(c, &p.Missing, func(c *wire.Codec, m *kind.Missing) {
		wire.Number(c, &m.Kind)
		c.String(&m.Reason)
		c.Require(kind.All.Has(m.Kind))
	})
	c.Bytes(&p.GPU)
	c.Bytes(&p.Cores)
	wire.Number(c, &p.Quota)
	wire.Number(c, &p.QuotaGroup)
	wire.Number(c, &p.Silence)
	c.Bool(&p.SilenceIsSet)
	c.Bool(&p.Repairable)
	c.Bool(&p.Strict)
	c.Bool(&p.Reproducible)
	c.Bool(&p.SingleCopy)
	c.String(&p.Algorithm)
	wire.Number(c, &p.ChunkSize)
}

// PeerTable holds every rank's PeerInfo, by rank.
type PeerTable []PeerInfo
