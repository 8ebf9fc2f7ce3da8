package tutti

import (
	"net/netip"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/status"
)

// Address returns where the ID's maker listens.
func (id ID) Address() netip.AddrPort { return bootstrap.ID(id).Addresses()[0] }

// Address returns where this rank listens.
func (c *Comm) Address() netip.AddrPort { return c.runtime().Address() }

// Token returns the part of the ID that is no secret.
func (id ID) Token() uint64 { return bootstrap.ID(id).Token() }

// Gathered returns how many ranks wait at this one to make a child.
func (c *Comm) Gathered() int { return c.runtime().Gathered() }

// Voters returns how many ranks this one knows to be in Agree.
func (c *Comm) Voters() int { return c.runtime().Voters() }

// Report returns what this rank tells "tutti status", with its trace.
func (c *Comm) Report() status.Rank { return c.runtime().Report(true) }
