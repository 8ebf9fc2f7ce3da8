package communicator

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/topo"
)

// NoColor is the color of a rank that wants no communicator from Split.
const NoColor = -1

// Split returns a communicator of the ranks that give the same color, ordered by key and then by their rank in c.
func (c *Communicator) Split(ctx context.Context, color, key int, options CreateOptions) (*Communicator, error) {
	var colorErr error
	if color < NoColor {
		colorErr = fmt.Errorf("color %d is negative, and not NoColor", color)
	}
	values, err := c.prepareChild(ctx, "Split", options, colorErr)
	if err != nil {
		return nil, err
	}
	all, err := c.gatherArguments(ctx, "Split", childArguments{Color: int64(color), Key: int64(key)}, options)
	if err != nil || color == NoColor {
		return nil, err
	}
	members := slices.DeleteFunc(topo.AllRanks(c.size), func(rank int) bool { return all[rank].Color != int64(color) })
	slices.SortStableFunc(members, func(a, b int) int { return cmp.Compare(all[a].Key, all[b].Key) })
	cr := c.childOf(members, "Split", values, all[0].Nonce)
	cr.conditions.Healthy = true
	return cr.run(ctx)
}
