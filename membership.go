package tutti

import (
	"context"

	"github.com/tutti-ccl/tutti/internal/bootstrap"
	"github.com/tutti-ccl/tutti/internal/communicator"
)

// Agree reports whether every member passed true. All that get an answer get the
// same one, whoever dies meanwhile. It works if c has failed, and a member that
// has died, closed, gone silent or called [Comm.Repair] counts as false.
// While c works, it has its place among the collectives: a rank that is in another
// one gets [ErrMismatch], and can then come here.
//
// It needs more than half of the members that have neither closed nor died; of
// exactly half, the side with the lowest such rank. A minority waits until ctx
// ends, or returns [ErrEvicted] on learning that it was repaired away.
//
// A call whose ctx ends fails c, but has voted. The next call waits for that
// same answer, and must pass the same value.
func (c *Comm) Agree(ctx context.Context, ok bool) (bool, error) {
	all, err := c.runtime().Agree(ctx, ok)
	return all, public(err)
}

// Repair returns a communicator of the ranks of c that are still there, in their
// order; see [Comm.PreviousRanks]. It waits for every rank to call it that has not
// died, closed or gone silent, and starts over if more do meanwhile. It fails c,
// if nothing has, so that ranks which wait in an operation come too. It lets go of this rank's held CUDA streams.
//
// It needs a majority as [Comm.Agree] does, so at most one side of a partition
// goes on. A rank that was left out gets [ErrEvicted], and so does one that runs out of file descriptors.
//
// If ctx ends the repair goes on. Call Repair again to wait for it, or close c.
func (c *Comm) Repair(ctx context.Context, opts ...Option) (*Comm, error) {
	return asComm(c.runtime().Repair(ctx, createOptions(opts)))
}

// GrowID makes an ID for one [Comm.Grow], which the application carries to the
// newcomers. It is local, and any member may call it. This rank then serves their
// rendezvous, so the ID lasts until it is used or expires, or c is closed.
func (c *Comm) GrowID() (ID, error) {
	id, err := c.runtime().GrowID()
	return ID(id), err
}

// Grow returns a communicator of size ranks, in which the members of c keep their
// ranks, and newcomers that call [Join] have the rest. Every member calls it, in
// its place among the collectives, with the ID from [Comm.GrowID] or with the
// zero ID. If all give the zero ID, it is the newest unused one that any made.
//
// All ranks get the new communicator, or none. c stays usable, also if a
// newcomer fails to come, and may be closed before or after its child.
func (c *Comm) Grow(ctx context.Context, id ID, size int, opts ...Option) (*Comm, error) {
	return asComm(c.runtime().Grow(ctx, bootstrap.ID(id), size, createOptions(opts)))
}

// Join is a newcomer's side of [Comm.Grow]. Its rank is from the old size up to the new.
func Join(ctx context.Context, id ID, size, rank int, opts ...Option) (*Comm, error) {
	return asComm(communicator.Join(ctx, bootstrap.ID(id), size, rank, createOptions(opts)))
}

// Shrink returns a communicator of the ranks of c that are not excluded, in their
// order. Those ranks call it, with the same list. It needs nothing from the
// excluded, be they alive, closed, stopped or dead, and works if c has failed.
//
// It first waits for this rank's pending operations on c to end. With [WithAbort]
// it fails c instead. All ranks get the new communicator, or none.
//
// The excluded are evicted from c when it fails or is closed, so their [Comm.Repair] returns
// [ErrEvicted]. A further collective on c shows that they are still members, and spares them.
//
// Calls with the same list run in turn, and match in the order made. If one fails, so do those that wait for it.
//
// Shrink needs no majority, so two sides of a partition can each exclude the
// other. [Comm.Repair] rules that out, and needs no list.
func (c *Comm) Shrink(ctx context.Context, exclude []int, opts ...Option) (*Comm, error) {
	return asComm(c.runtime().Shrink(ctx, exclude, createOptions(opts)))
}

// NoColor is the color of a rank that wants no communicator from [Comm.Split].
const NoColor = communicator.NoColor

// Split returns a communicator of the ranks that give the same color, ordered by
// key and then by their rank in c. Every member calls it, in its place among the
// collectives. Colors are not negative, but for [NoColor], which returns nil.
func (c *Comm) Split(ctx context.Context, color, key int, opts ...Option) (*Comm, error) {
	return asComm(c.runtime().Split(ctx, color, key, createOptions(opts)))
}
