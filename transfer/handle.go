package transfer

import (
	"context"

	"github.com/tutti-ccl/tutti/internal/onesided"
)

// Handle names a peer's region, or a grant on it. It holds no secret, and may travel as text by any means.
// It is good for one life of that agent, and one registration of that name.
type Handle onesided.Handle

// Lookup returns a handle for the region that a linked peer has under a name.
func (a *Agent) Lookup(ctx context.Context, peer, name string) (Handle, error) {
	h, err := a.impl().Lookup(ctx, peer, name)
	return Handle(h), err
}

// Peer returns the address of the region's agent.
func (h Handle) Peer() string { return onesided.Handle(h).Peer() }

// Name returns the region's name.
func (h Handle) Name() string { return onesided.Handle(h).Name() }

// Size returns the region's size in bytes.
func (h Handle) Size() int { return onesided.Handle(h).Size() }

// Named returns the handle of the region's grant that has a name. It does not ask whether there is one.
func (h Handle) Named(grant string) Handle { return Handle(onesided.Handle(h).Named(grant)) }

// Layout returns the region's layout, which includes the type of its elements.
func (h Handle) Layout() Layout { return Layout(onesided.Handle(h).Layout()) }

func (h Handle) String() string { return onesided.Handle(h).String() }

// MarshalText implements [encoding.TextMarshaler].
func (h Handle) MarshalText() ([]byte, error) { return onesided.Handle(h).MarshalText() }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (h *Handle) UnmarshalText(text []byte) error { return (*onesided.Handle)(h).UnmarshalText(text) }
