package transfer

import (
	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/onesided"
)

// Access is what peers may do. It does not bind a region's own agent.
type Access int

// The kinds of access.
const (
	// Private keeps peers out, but for those that hold a [Grant].
	Private Access = Access(onesided.Private)
	// ReadOnly allows pulls.
	ReadOnly Access = Access(onesided.ReadOnly)
	// Writable allows pulls and pushes.
	Writable Access = Access(onesided.Writable)
)

// Layout describes a region as a paged cache. Block b of layer l has BlockSize bytes,
// and starts at byte l*LayerStride + b*BlockStride. Keys and values that lie apart count as two layers.
type Layout struct {
	Layers, Blocks, BlockSize int
	// If both are zero, each layer's blocks lie end to end, and so do the layers.
	LayerStride, BlockStride int
}

// Region is memory that an agent has registered. It is safe for concurrent use.
type Region onesided.Region

func (r *Region) impl() *onesided.Region { return (*onesided.Region)(r) }

// Register gives memory a name. Use [tutti.BufferOf] for a slice. The memory must stay
// valid until [Region.Deregister] or [Agent.Close]. As a cache, it has one layer of one block.
func (a *Agent) Register(name string, data tutti.Buffer, access Access) (*Region, error) {
	return a.RegisterCache(name, data, access, Layout{Layers: 1, Blocks: 1, BlockSize: memory.Opaque(data).View().Size()})
}

// RegisterCache is [Agent.Register] for a paged cache.
func (a *Agent) RegisterCache(name string, data tutti.Buffer, access Access, layout Layout) (*Region, error) {
	r, err := a.impl().Register(name, memory.Opaque(data).View(), onesided.Access(access), onesided.Layout(layout))
	return (*Region)(r), err
}

// Handle returns what [Agent.Lookup] gives a peer.
func (r *Region) Handle() Handle { return Handle(r.impl().Handle()) }

// Revoke ends every transfer that uses the region, its own agent's too, and all handles and grants so far.
// Its name stays closed to peers until it is registered anew. It needs nothing from any peer. Once it returns,
// no byte changes until the owner starts a pull or makes a new grant, and no pull that was reading the region succeeds.
func (r *Region) Revoke() { r.impl().Revoke() }

// Deregister is [Region.Revoke] for good. It frees the name, and the agent's hold on the memory.
func (r *Region) Deregister() { r.impl().Deregister() }

// Grant opens some blocks of a region to whoever has its handle, until it is revoked.
// Give each request's pages a grant of their own, in a [Private] region.
type Grant onesided.Grant

func (g *Grant) impl() *onesided.Grant { return (*onesided.Grant)(g) }

// Grant opens blocks, in all layers, for pulls or for pushes too. A [ReadOnly] region grants only pulls.
func (r *Region) Grant(access Access, blocks []int) (*Grant, error) {
	g, err := r.impl().Grant(onesided.Access(access), blocks)
	return (*Grant)(g), err
}

// Handle returns the handle through which a peer uses the grant. Blocks keep their numbers in the region.
func (g *Grant) Handle() Handle { return Handle(g.impl().Handle()) }

// Revoke ends the grant and the transfers that use it, and needs nothing from any peer. Once it returns,
// none of them changes a byte, and none that was reading succeeds. It may be repeated.
func (g *Grant) Revoke() { g.impl().Revoke() }
