package communicator

import (
	"context"
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/settings"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// Shrink returns a communicator of the ranks of c that are not excluded. It runs no operation on c, and so works if c has failed.
// It first waits for this rank's pending operations, or ends them if the options have settings.Abort.
func (c *Communicator) Shrink(ctx context.Context, exclude []int, options CreateOptions) (*Communicator, error) {
	isAbort := func(o settings.Option) bool { return o == settings.Abort }
	aborts := slices.ContainsFunc(options.Settings, isAbort)
	options.Settings = slices.DeleteFunc(slices.Clone(options.Settings), isAbort)
	members, excludeErr := c.ranksBut(exclude)
	values, err := c.prepareChild(ctx, "Shrink", options, excludeErr)
	if err != nil {
		return nil, err
	}
	defer c.showRegrouping("Shrink", exclude)()
	if aborts {
		c.abort(&failure.Notice{Cause: failure.Aborted, Rank: c.rank, Detail: "by Shrink"})
	}
	found, _ := c.shrinks.LoadOrStore(operation.MixAll(0, members), new(shrinkQueue))
	queue := found.(*shrinkQueue)
	turn := queue.enter()
	c.reportLaunched()
	drain := c.engine.Pending()
	options.reportPlaced()

	var child *Communicator
	if drain(ctx) {
		child, err = c.shrinkInTurn(ctx, members, values, queue, turn)
	} else {
		wait := &failure.WaitError{Err: ctx.Err()}
		err = c.errorContext("Shrink").local(fmt.Errorf("operations are still pending, which WithAbort would end: %w", wait))
	}
	if err == nil {
		c.monitor.ForgetShortage()
		c.monitor.Exclude(exclude)
	}
	queue.leave(turn, err != nil)
	return child, err
}

// shrinkInTurn makes the child, once the earlier Shrinks to the same members have ended.
func (c *Communicator) shrinkInTurn(
	ctx context.Context, members []int, values *settings.Values, queue *shrinkQueue, turn *shrinkTurn,
) (*Communicator, error) {
	if err := turn.await(ctx); err != nil {
		return nil, c.errorContext("Shrink").local(err)
	}
	queue.attempts++
	cr := c.childOf(members, "Shrink", values, queue.made)
	cr.slot.Attempt = queue.attempts
	cr.conditions.Child = operation.Mix(cr.conditions.Child, queue.attempts)
	child, err := cr.run(ctx)
	if err == nil {
		queue.made++
		queue.attempts = 0
	}
	return child, err
}

// ranksBut returns the ranks that are not excluded, in order.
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
