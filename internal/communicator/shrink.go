package communicator

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// Shrink returns a communicator of the ranks of c that are not excluded, in their
// order. Those ranks call it, with the same list. It needs nothing from the
// excluded, be they alive, closed, stopped or dead, and works if c has failed.
//
// It first waits for this rank's pending operations on c to end. With [WithAbort]
// it fails c instead. All ranks get the new communicator, or none.
//
// The excluded are evicted from c when it fails or is closed, so their [Comm.Repair] returns
// [failure.ErrEvicted]. A further collective on c shows that they are still members, and spares them.
//
// Calls with the same list run in turn, and match in the order made. If one fails, so do those that wait for it.
//
// Shrink needs no majority, so two sides of a partition can each exclude the
// other. [Comm.Repair] rules that out, and needs no list.
func (c *Communicator) Shrink(ctx context.Context, exclude []int, options CreateOptions) (*Communicator, error) {
	aborts := slices.Contains(options.Settings, settings.Abort)
	options.Settings = slices.DeleteFunc(slices.Clone(options.Settings), func(o settings.Option) bool { return o == settings.Abort })
	members, err := c.ranksBut(exclude)
	values, err := c.prepare(ctx, "Shrink", options, err)
	if err != nil {
		return nil, err
	}
	defer c.regroup("Shrink", exclude)()
	if aborts {
		c.abort(&failure.Notice{Cause: failure.Aborted, Rank: c.rank, Detail: "by Shrink"})
	}
	found, _ := c.shrinks.LoadOrStore(operation.MixAll(0, members), new(shrinkQueue))
	queue := found.(*shrinkQueue)
	turn := queue.enter()
	drain := c.engine.Pending()
	options.reportPlaced()
	var shrunk *Communicator
	if drain(ctx) {
		shrunk, err = c.shrinkInTurn(ctx, members, values, queue, turn)
	} else {
		err = c.errorContext("Shrink").local(fmt.Errorf("operations are still pending, which WithAbort would end: %w", &failure.WaitError{Err: ctx.Err()}))
	}
	if err == nil {
		c.monitor.ForgetShortage()
		c.monitor.Exclude(exclude)
	}
	queue.leave(turn, err != nil)
	return shrunk, err
}

func (c *Communicator) shrinkInTurn(ctx context.Context, members []int, values *settings.Values, queue *shrinkQueue, turn *shrinkTurn) (*Communicator, error) {
	err := turn.await(ctx)
	if err != nil {
		return nil, c.errorContext("Shrink").local(err)
	}
	queue.attempts++
	child := c.childOf(members, "Shrink", values, queue.made)
	child.Attempt = queue.attempts
	child.reliance.Child = operation.Mix(child.reliance.Child, child.Attempt)
	shrunk, err := child.run(ctx)
	if err == nil {
		queue.made++
		queue.attempts = 0
	}
	return shrunk, err
}

func (c *Communicator) ranksBut(exclude []int) ([]int, error) {
	excluded := make([]bool, c.size)
	for _, rank := range exclude {
		switch {
		case rank < 0 || rank >= c.size:
			return nil, fmt.Errorf("rank %d is not in this communicator of %d", rank, c.size)
		case rank == c.rank:
			return nil, fmt.Errorf("rank %d is excluded, and so does not call it", rank)
		}
		excluded[rank] = true
	}
	return slices.DeleteFunc(topo.AllRanks(c.size), func(rank int) bool { return excluded[rank] }), nil
}

// NoColor is the color of a rank that wants no communicator from [Comm.Split].
const NoColor = -1

// Split returns a communicator of the ranks that give the same color, ordered by
// key and then by their rank in c. Every member calls it, in its place among the
// collectives. Colors are not negative, but for [NoColor], which returns nil.
func (c *Communicator) Split(ctx context.Context, color, key int, options CreateOptions) (*Communicator, error) {
	var bad error
	if color < NoColor {
		bad = fmt.Errorf("color %d is negative, and not NoColor", color)
	}
	values, err := c.prepare(ctx, "Split", options, bad)
	if err != nil {
		return nil, err
	}
	wishes, err := c.gatherWishes(ctx, "Split", wish{Color: int64(color), Key: int64(key)}, options)
	if err != nil || color == NoColor {
		return nil, err
	}
	members := slices.DeleteFunc(topo.AllRanks(c.size), func(rank int) bool { return wishes[rank].Color != int64(color) })
	slices.SortStableFunc(members, func(a, b int) int { return cmp.Compare(wishes[a].Key, wishes[b].Key) })
	child := c.childOf(members, "Split", values, wishes[0].Nonce)
	child.reliance.Healthy = true
	return child.run(ctx)
}
