package tutti

import (
	"net/netip"

	"github.com/tutti-ccl/tutti/internal/member"
	"github.com/tutti-ccl/tutti/internal/status"
)

// Address returns where the ID's maker listens.
func (id ID) Address() netip.AddrPort {
	_, addresses, _ := id.open()
	return addresses[0]
}

// Address returns where this rank listens.
func (c *Comm) Address() netip.AddrPort { return c.node.listener.addresses[0] }

// Token returns the part of the ID that is no secret.
func (id ID) Token() uint64 {
	inv, _, _ := id.open()
	return inv.Token
}

// Gathered returns how many ranks wait at this one to make a child.
func (c *Comm) Gathered() int { return c.node.nursery.Gathered() }

// Voters returns how many ranks this one knows to be in Agree.
func (c *Comm) Voters() int { return c.size - len(c.node.monitor.Absent(member.Agreement)) }

// Report returns what this rank tells "tutti status", with its trace.
func (c *Comm) Report() status.Rank { return c.node.report(true) }
