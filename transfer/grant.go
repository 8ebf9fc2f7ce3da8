package transfer

import (
	"time"

	"github.com/tutti-ccl/tutti/internal/onesided"
)

// Grant opens some blocks of a region to whoever has its handle, until it is revoked.
// Give each request's pages a grant of their own, in a [Private] region.
type Grant onesided.Grant

func (g *Grant) impl() *onesided.Grant { return (*onesided.Grant)(g) }

// Grant opens blocks, in all layers, for pulls or for pushes too. A [ReadOnly] region grants only pulls.
func (r *Region) Grant(access Access, blocks []int) (*Grant, error) {
	g, err := r.impl().Grant(onesided.Access(access), blocks)
	return (*Grant)(g), err
}

// GrantNamed is [Region.Grant] under a name, such as a request's ID, from which a peer makes the grant's handle with
// [Handle.Named]. Unless lease is 0, the grant expires after that time, as with [Grant.Renew].
// A name is free again once its grant has ended, and old handles then reach the new grant. So do not reuse names.
func (r *Region) GrantNamed(name string, access Access, blocks []int, lease time.Duration) (*Grant, error) {
	g, err := r.impl().GrantNamed(name, onesided.Access(access), blocks, lease)
	return (*Grant)(g), err
}

// Named returns the region's grant that has a name. It returns nil if there is none, or if its revocation is complete.
func (r *Region) Named(name string) *Grant { return (*Grant)(r.impl().Named(name)) }

// Renew gives the grant a lease from now on, which a peer can start over with [Renew]. If the lease runs out, the grant
// is revoked, and then there is an [Expired] event. Renew fails with [ErrRevoked] if the grant has ended.
func (g *Grant) Renew(lease time.Duration) error { return g.impl().Renew(lease) }

// Handle returns the handle through which a peer uses the grant. Blocks keep their numbers in the region.
func (g *Grant) Handle() Handle { return Handle(g.impl().Handle()) }

// Revoke ends the grant and the transfers that use it, and needs nothing from any peer. Once it returns,
// none of them changes a byte, and none that was reading succeeds. It may be repeated.
func (g *Grant) Revoke() { g.impl().Revoke() }
