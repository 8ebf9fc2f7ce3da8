package transfer

import (
	"context"
	"fmt"

	"github.com/tutti-ccl/tutti/internal/onesided"
)

// EventKind says what has happened.
type EventKind int

// The kinds of event.
const (
	// Linked says that a link is up, whichever end asked for it.
	Linked EventKind = EventKind(onesided.Linked)
	// Unlinked says that a link has ended, and that all it held is freed.
	Unlinked EventKind = EventKind(onesided.Unlinked)
	// Notified says that a peer's transfer with a note is complete.
	Notified EventKind = EventKind(onesided.Notified)
	// Expired says that a grant's lease has run out, and that the grant has been revoked.
	Expired EventKind = EventKind(onesided.Expired)
)

func (k EventKind) String() string {
	if k < Linked || k > Expired {
		return fmt.Sprintf("EventKind(%d)", int(k))
	}
	return [...]string{Linked: "linked", Unlinked: "unlinked", Notified: "notified", Expired: "expired"}[k]
}

// Event is something that an agent tells its application.
type Event struct {
	Kind   EventKind
	Peer   string // of all but Expired
	Region string // of Notified and Expired
	Grant  string // of Expired: the grant's name, if it has one
	Note   []byte // of Notified
	Err    error  // of Unlinked: nil if both ends agreed on it, and [ErrStale] among others if the peer has died
}

// NextEvent waits for the oldest event that has not been read.
// After [Agent.Close] it returns the rest, and then [ErrClosed].
func (a *Agent) NextEvent(ctx context.Context) (Event, error) {
	e, err := a.impl().NextEvent(ctx)
	return Event{Kind: EventKind(e.Kind), Peer: e.Peer, Region: e.Region, Grant: e.Grant, Note: e.Note, Err: e.Err}, err
}
