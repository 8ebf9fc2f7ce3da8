package engine

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
)

// maxCachedSteps bounds the cache's memory, at some 200 bytes a step.
const maxCachedSteps = 8192

// cachedPlan is a plan with the shape that it was made for.
type cachedPlan struct {
	*plan.Plan
	shape       operation.Shape
	fingerprint uint64
	oneShot     *plan.OneShot // the plan's, if that is worth running
	// The zero-copy plans are made when they are first needed: one for calls in which no rank works in place, and one for the rest.
	zeroCopy, zeroCopyInPlace *plan.Plan
}

// planCache keeps the plans of recent collectives, so that a repeated one neither plans nor allocates.
type planCache struct {
	planner Planner

	byHash map[uint64]*cachedPlan
	recent [16]*cachedPlan // spares the map, whose lookup would show in a small call
	steps  int             // in all the plans of byHash, with one more for each plan
}

// recentFor returns where the last plan of a call is, unless another has taken its place.
func (c *planCache) recentFor(of *operation.Call) **cachedPlan {
	key := uint64(of.Count)<<24 + uint64(of.Root)<<12 + uint64(of.Kind)<<8 + uint64(of.Type)<<4 + uint64(of.Op)
	return &c.recent[key*0x9e3779b97f4a7c15>>60] // Fibonacci hashing
}

// recentOf returns the plan of a shape if that has been used lately, and otherwise nil.
func (c *planCache) recentOf(shape *operation.Shape) *cachedPlan {
	if cached := *c.recentFor(&shape.Call); cached != nil && cached.shape.Equal(shape) {
		return cached
	}
	return nil
}

// get returns the plan of a shape, and has it made if need be.
func (c *planCache) get(shape *operation.Shape) *cachedPlan {
	if cached := c.recentOf(shape); cached != nil {
		return cached
	}
	hash := shape.Hash()
	cached := c.byHash[hash]
	if cached == nil || !cached.shape.Equal(shape) {
		cached = &cachedPlan{shape: shape.Clone(), fingerprint: shape.Fingerprint()}
		cached.Plan = c.planner.Plan(&cached.shape)
		cached.oneShot = worthRunning(cached.OneShot)
		c.add(hash, cached)
	}
	*c.recentFor(&shape.Call) = cached
	return cached
}

// zeroCopy returns the zero-copy plan of a call, and has it made if need be. It has no more steps than the staged plan, which bounds the cache.
func (c *planCache) zeroCopy(cached *cachedPlan, anyInPlace bool) *plan.Plan {
	p := &cached.zeroCopy
	if anyInPlace {
		p = &cached.zeroCopyInPlace
	}
	if *p == nil {
		*p = c.planner.PlanZeroCopy(&cached.shape, anyInPlace)
	}
	return *p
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
