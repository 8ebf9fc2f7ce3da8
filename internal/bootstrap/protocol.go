package bootstrap

import (
	"fmt"
	"time"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/topo"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A rank sends the rendezvous a registration, and waits. While other ranks are missing it hears empty answers, which serve
// as heartbeats, and then the peer table or why there is none. To give up it sends a withdrawal, which ends the rendezvous
// for all. A relay speaks the same protocol to its tree parent, on behalf of all the ranks below it.

// Slot is a rank's place at a rendezvous.
type Slot struct {
	Rank, Size int

	InTree    bool   // the rendezvous is a tree; if not, the other fields are zero
	Node      int    // the tree node at which the rank registers, which may be the rank itself
	Ancestors []int  // the nodes above Node, up to the root, by their ranks in the parent communicator
	Attempt   uint64 // counts this rank's tries to make the same child
}

// registration is the first message on a connection.
type registration struct {
	Slot
	Silence time.Duration // the sender's silence limit
	Entries []entry       // a rank's own, or those that a relay has so far
}

// entry is one row of the peer table.
type entry struct {
	Rank int
	Info topo.PeerInfo
}

func (r *registration) Fields(c *wire.Codec) {
	wire.Number(c, &r.Rank)
	wire.Number(c, &r.Size)
	wire.Number(c, &r.Node)
	c.Bool(&r.InTree)
	wire.List(c, &r.Ancestors, wire.Number)
	wire.Number(c, &r.Attempt)
	wire.Number(c, &r.Silence)
	entryFields(c, &r.Entries)
	c.Require(r.Rank >= 0 && r.Rank < r.Size && r.Size <= topo.MaxRanks &&
		r.Node >= 0 && r.Node <= r.Rank && (r.Node > 0) == (len(r.Ancestors) > 0) && len(r.Entries) > 0)
}

func entryFields(c *wire.Codec, list *[]entry) {
	wire.List(c, list, func(c *wire.Codec, e *entry) {
		wire.Number(c, &e.Rank)
		e.Info.Fields(c)
	})
}

// update is any message that follows a registration.
type update struct {
	Entries    []entry // more of a relay's
	Withdrawal *withdrawal
}

func (u *update) Fields(c *wire.Codec) {
	entryFields(c, &u.Entries)
	wire.Optional(c, &u.Withdrawal)
}

// withdrawal says that a rank has given up, or has died.
type withdrawal struct {
	Rank   int
	Cause  failure.Cause
	Detail string
	Parent *failure.Notice // the failure of the parent communicator, if that is why
}

func (w *withdrawal) Fields(c *wire.Codec) {
	wire.Number(c, &w.Rank)
	wire.Number(c, &w.Cause)
	c.String(&w.Detail)
	wire.Optional(c, &w.Parent)
}

// answer is a message from the rendezvous. At most one of its fields is set.
type answer struct {
	Peers topo.PeerTable
	AbortError
	Obstacle string // why the rendezvous cannot go on, if no rank is to blame
}

func (a *answer) Fields(c *wire.Codec) {
	wire.List(c, (*[]topo.PeerInfo)(&a.Peers), func(c *wire.Codec, info *topo.PeerInfo) { info.Fields(c) })
	wire.Optional(c, &a.Notice)
	c.String(&a.Name)
	c.Bool(&a.OfParent)
	c.String(&a.Obstacle)
}

// AbortError says because of which rank a communicator was not made.
type AbortError struct {
	*failure.Notice
	Name     string // the name of that rank's host, if it is known
	OfParent bool   // the notice numbers ranks as the parent communicator does
	InDoubt  bool   // the other ranks may have made the communicator all the same
}

func (e *AbortError) Error() string {
	return fmt.Sprintf("rendezvous failed because of rank %d", e.Rank)
}
