package communicator

import (
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/settings"
)

// CreateOptions is the options of a call that makes a communicator.
//
// The callbacks are for a front end that runs the call in the background, as the C library does. Either may be nil.
type CreateOptions struct {
	// Settings take the place of TUTTI_ variables, and of what a child inherits from its parent.
	Settings []settings.Option

	// OnValidated is called when the arguments have proved good, before the call has any effect on its parent or its peers.
	// It may hold the call up, and may end the call by returning an error.
	OnValidated func() error

	// OnPlaced is called when a Grow, Shrink or Split has its place among its parent's calls, which takes no wait for a peer.
	OnPlaced func()
}

// load returns the settings of a call. parent is nil unless the call makes a child.
func (o CreateOptions) load(call string, parent *settings.Values) (*settings.Values, error) {
	values, err := settings.Resolve(parent, o.Settings)
	if err != nil {
		return nil, failure.Invalid(call, err)
	}
	return values, nil
}

func (o CreateOptions) reportValidated() error {
	if o.OnValidated == nil {
		return nil
	}
	return o.OnValidated()
}

func (o CreateOptions) reportPlaced() {
	if o.OnPlaced != nil {
		o.OnPlaced()
	}
}
