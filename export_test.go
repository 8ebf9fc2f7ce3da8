package tutti

import "net/netip"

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
