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

	// If Heads is not 0, a block consists of Rows equal rows, each of which has that many equal heads, so that [Blocks]
	// can slice it. Rows is 1, or 0, if a block holds its heads one after another. If it holds its tokens one after
	// another, Rows is their number.
	Heads, Rows int

	// Type is PyTorch's name for the type of the elements, and by default that of the buffer's. Transfers between
	// different types are refused. Bytes (uint8) go with any type, and a handle gives their type as "".
	Type string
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

// MaxBuffers is the most buffers that [Agent.RegisterLayers] takes: 1,024.
const MaxBuffers = onesided.MaxBuffers

// RegisterLayers is [Agent.RegisterCache] for a cache that has a buffer for each layer, all on the host or on one GPU.
// They may be separate allocations, or interleaved parts of one. The layout describes one layer, so leave its Layers and
// LayerStride at 0. Transfers to and from the region take blocks, and no ranges.
func (a *Agent) RegisterLayers(name string, layers []tutti.Buffer, access Access, layout Layout) (*Region, error) {
	views := make([]memory.View, len(layers))
	for i, layer := range layers {
		views[i] = memory.Opaque(layer).View()
	}
	r, err := a.impl().RegisterLayers(name, views, onesided.Access(access), onesided.Layout(layout))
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
