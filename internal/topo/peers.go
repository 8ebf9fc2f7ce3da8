// Package topo describes where the ranks of a communicator are.
package topo

import (
	"net/netip"
	"time"

	"github.com/tutti-ccl/tutti/internal/transport/kind"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// PeerInfo is what a rank tells the others about itself.
type PeerInfo struct {
	Token       uint64 // of its routes
	Incarnation wire.Incarnation
	Name        string           // of its host, for people
	Addresses   []netip.AddrPort // best first

	Machine uint64 // identifies its kernel
	Network uint64 // and, with that, its network namespace
	Host    uint64 // and, with that, its host ID; 0 if it cannot share memory
	GPU     []byte // empty unless it has one that it would share

	Transports kind.Set       // those between hosts that it can use
	Missing    []kind.Missing // those that it is allowed, but cannot use

	Cores      []byte // its affinity, as a big-endian number
	Quota      int    // thousandths of a core, or 0
	QuotaGroup uint64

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
func (card *PeerInfo) Fields(c *wire.Codec) {
	wire.Number(c, &card.Token)
	wire.Number(c, &card.Incarnation)
	c.String(&card.Name)
	wire.List(c, &card.Addresses, func(c *wire.Codec, address *netip.AddrPort) {
		encoded, _ := address.MarshalBinary()
		if c.Bytes(&encoded); !address.IsValid() {
			c.Require(address.UnmarshalBinary(encoded) == nil)
		}
	})
	c.Require(len(card.Addresses) > 0)
	wire.Number(c, &card.Machine)
	wire.Number(c, &card.Network)
	wire.Number(c, &card.Host)
	wire.Number(c, &card.Transports)
	wire.List(c, &card.Missing, func(c *wire.Codec, m *kind.Missing) {
		wire.Number(c, &m.Kind)
		c.String(&m.Reason)
		c.Require(kind.All.Has(m.Kind))
	})
	c.Bytes(&card.GPU)
	c.Bytes(&card.Cores)
	wire.Number(c, &card.Quota)
	wire.Number(c, &card.QuotaGroup)
	wire.Number(c, &card.Silence)
	c.Bool(&card.SilenceIsSet)
	c.Bool(&card.Repairable)
	c.Bool(&card.Strict)
	c.Bool(&card.Reproducible)
	c.Bool(&card.SingleCopy)
	c.String(&card.Algorithm)
	wire.Number(c, &card.ChunkSize)
}

// PeerTable is every rank's card, by rank.
type PeerTable []PeerInfo
