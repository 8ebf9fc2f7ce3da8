package onesided

import (
	"context"
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/memory"
)

// MaxNote is the most bytes in a notification.
const MaxNote = 16 << 10

// OpKind says what a transfer does.
type OpKind uint8

// The kinds of transfer. The last two move no data, and are pulls of nothing to the agent's empty region.
const (
	Pull OpKind = iota
	Push
	Note  // to the agent at Peer
	Renew // the lease of Remote's grant
)

// Op describes a transfer between a local region and a peer's.
type Op struct {
	Kind   OpKind
	Local  *Region
	Remote Handle
	Peer   string
	Ranges []memory.Piece
	Blocks *Blocks // if set, it takes the place of Ranges
	Notify bool    // the target gets Note as an event
	Note   []byte
	After  []Condition
}

// Condition is something that must have happened before a transfer may begin.
type Condition interface {
	// Wait returns nil once it has happened, and an error if it never will or if ctx ends.
	Wait(ctx context.Context) error
}

// String names the kind, and the peer or its region.
func (o Op) String() string {
	switch o.Kind {
	case Push:
		return fmt.Sprint("push to ", o.Remote)
	case Note:
		return "note to " + o.Peer
	case Renew:
		return fmt.Sprint("renewal of a grant of ", o.Remote)
	}
	return fmt.Sprint("pull from ", o.Remote)
}

// check checks a transfer's arguments, and returns its local region and what it moves.
func (o *Op) check(a *Agent) (*Region, transferList, error) {
	switch {
	case len(o.Note) > MaxNote:
		return nil, nil, invalid("a note of %d bytes is past the limit of %d", len(o.Note), MaxNote)
	case slices.Contains(o.After, nil):
		return nil, nil, invalid("a condition is nil")
	case o.Kind != Note && o.Remote.ref.name == "":
		return nil, nil, invalid("the zero Handle names no region")
	case o.Kind == Note || o.Kind == Renew:
		return a.empty, pieceList(nil), nil
	case o.Local == nil || o.Local.agent != a:
		return nil, nil, invalid("the local region is not this agent's")
	}
	moved, err := o.list()
	return o.Local, moved, err
}

func (o *Op) list() (transferList, error) {
	dst, src := &o.Local.ref, &o.Remote.ref
	if o.Kind == Push {
		dst, src = src, dst
	}
	if err := checkTypes(&dst.layout, &src.layout); err != nil {
		return nil, err
	}
	if o.Blocks != nil {
		return o.Blocks.list(&dst.layout, &src.layout)
	}
	if len(o.Ranges) > 0 && (dst.blocksOnly || src.blocksOnly) {
		return nil, invalid("a region that was registered layer by layer takes blocks, and no ranges")
	}
	return rangePieces(o.Ranges, dst.size, src.size)
}

// open returns the message that opens the transfer, but for the description of its list.
func (o *Op) open() openMessage {
	ref := &o.Remote.ref
	return openMessage{
		Push: o.Kind == Push, Name: ref.name, Generation: ref.generation, Grant: ref.grant, RegionSize: ref.size,
		Renew: o.Kind == Renew, Notify: o.Notify, Note: slices.Clone(o.Note),
	}
}

// target returns the peer that the transfer is with.
func (o *Op) target(a *Agent) (*peer, error) {
	if o.Kind == Note {
		return a.peerAt(o.Peer)
	}
	return a.ownerOf(&o.Remote.ref)
}
