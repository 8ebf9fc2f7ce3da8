package engine

import (
	"github.com/tutti-ccl/tutti/internal/call"
	"github.com/tutti-ccl/tutti/internal/plan"
)

// maxCachedSteps bounds the cache's memory, at some 200 bytes a step.
const maxCachedSteps = 8192

type cachedPlan struct {
	*plan.Plan
	shape       plan.Shape
	fingerprint uint64
}

type planCache struct {
	byHash map[uint64]*cachedPlan
	last   *cachedPlan
	steps  int
}

func (c *planCache) get(shape *plan.Shape, world World) *cachedPlan {
	if c.last != nil && c.last.shape.Equal(shape) {
		return c.last
	}
	hash := shape.Hash()
	if c.last = c.byHash[hash]; c.last == nil || !c.last.shape.Equal(shape) {
		c.last = newCachedPlan(shape, world)
		c.add(hash, c.last)
	}
	return c.last
}

func newCachedPlan(shape *plan.Shape, world World) *cachedPlan {
	cached := &cachedPlan{shape: shape.Clone()}
	cached.Plan = world.Plan(&cached.shape)
	var shared []int
	switch shape.Kind {
	case call.AllGatherV:
		shared = shape.Dst.Counts
	case call.ReduceScatterV:
		shared = shape.Src.Counts
	}
	cached.fingerprint = shape.Fingerprint(shared)
	return cached
}

func (c *planCache) add(hash uint64, cached *cachedPlan) {
	if c.byHash == nil {
		c.byHash = make(map[uint64]*cachedPlan)
	}
	c.remove(hash)
	for victim := range c.byHash { // at random, which does well on a cycle that is too long to fit
		if c.steps <= maxCachedSteps {
			break
		}
		c.remove(victim)
	}
	c.byHash[hash] = cached
	c.steps += 1 + len(cached.Steps)
}

func (c *planCache) remove(hash uint64) {
	if cached := c.byHash[hash]; cached != nil {
		c.steps -= 1 + len(cached.Steps)
		delete(c.byHash, hash)
	}
}
