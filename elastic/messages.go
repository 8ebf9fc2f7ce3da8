package elastic

import (
	"github.com/tutti-ccl/tutti"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// A newcomer joins over one connection to a member's door, whose handshake proves the job's secret.
//
//	newcomer                        member
//	joinRequest                →
//	                           ←    joinReply with no Size, repeated as a heartbeat
//	                           ←    joinReply with a rank assignment
//	calls tutti.Join                calls Comm.Grow, with all members
//	joinedAck, and hangs up    →
//
// In place of an assignment, the last reply may carry a refusal or say that the job is over.
// A member that leaves just hangs up, and the newcomer tries another door.

var (
	doorRoute = wire.Route{Purpose: wire.Door}
	joinedAck = []byte{1}
)

// joinRequest has the settings that must be the same for a newcomer and its group.
type joinRequest struct {
	Reproducible bool // checked here, since a difference would fail the Grow for every newcomer in it
	Job          string
}

func (r *joinRequest) Fields(c *wire.Codec) {
	c.Bool(&r.Reproducible)
	c.String(&r.Job)
}

// joinReply is a member's message to a newcomer on its wait list.
type joinReply struct {
	// If Size is not zero, the reply is a rank assignment, and these are the arguments of the newcomer's Join.
	ID                tutti.ID
	Size, Rank        int
	Group, Generation uint64

	Doors     []string // of all members, if they have changed since the last reply
	Refusal   string   // why the request cannot be granted
	JobIsOver bool
}

func (r *joinReply) Fields(c *wire.Codec) {
	id := r.ID[:]
	c.Bytes(&id)
	c.Require(copy(r.ID[:], id) == len(r.ID))
	wire.Number(c, &r.Size)
	wire.Number(c, &r.Rank)
	wire.Number(c, &r.Group)
	wire.Number(c, &r.Generation)
	wire.List(c, &r.Doors, (*wire.Codec).String)
	c.String(&r.Refusal)
	c.Bool(&r.JobIsOver)
}
