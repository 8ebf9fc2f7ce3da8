package exec

import (
	"slices"
	"sync"

	"github.com/tutti-ccl/tutti/internal/algo"
	"github.com/tutti-ccl/tutti/internal/elem"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
)

// cachedPlan is a plan, with what the executor derives from it.
type cachedPlan struct {
	*plan.Plan
	call        operation.Call
	fingerprint uint32
	rows        int // in its busiest stage, which is how many thread blocks it can use

	makeTemplate sync.Once
	template     *gpu.Lockstep // nil if the plan cannot take the fast path
}

// planKey is all that a plan depends on, unless its kind is a vector kind.
type planKey struct {
	call    operation.Call
	inPlace bool
	members string // for the mapped algorithm, a byte for each rank or a description of all
}

// planCache keeps the plans of recent collectives. Both the callers and the progress thread use it.
type planCache struct {
	withinHost *algo.Planner

	mu        sync.Mutex
	plans     map[planKey]*cachedPlan
	steps     int
	exchanges map[int]*plan.Plan // by the words of a descriptor; only the progress thread uses it
}

// maxCachedSteps bounds the cache's memory, at some 250 bytes a step.
const maxCachedSteps = 16384

// get returns the plan with a key, and has it made if need be. The plans of vector kinds are not kept, since their counts seldom repeat.
func (c *planCache) get(key planKey, shape *operation.Shape, build func() *plan.Plan) *cachedPlan {
	c.mu.Lock()
	cached := c.plans[key]
	c.mu.Unlock()
	if cached != nil {
		return cached
	}
	cached = &cachedPlan{Plan: build(), call: key.call, fingerprint: uint32(shape.Fingerprint() >> 32)}
	cached.rows = busiestStage(cached.Plan)
	if key.call.Kind.Vector() {
		return cached
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.plans == nil || c.steps > maxCachedSteps {
		c.plans, c.steps = make(map[planKey]*cachedPlan), 0
	}
	c.plans[key] = cached
	c.steps += 1 + len(cached.Steps)
	return cached
}

func (c *planCache) clear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.plans = nil
}

// busiestStage returns the most rows that the tasks with one lag have together.
func busiestStage(p *plan.Plan) int {
	rows, most := make([]int, p.Depth), 1
	for i := range p.Tasks() {
		task := &p.Tasks()[i]
		rows[task.Lag] += divideUp(task.Width, gpu.Row)
		most = max(most, rows[task.Lag])
	}
	return most
}

// blocksFor returns how many thread blocks to give some rows. One takes a few of them at once, in less time than it takes
// several thread blocks to meet.
func blocksFor(rows int) int {
	const atOnce = 4
	if rows <= atOnce {
		return 1
	}
	return rows
}

// planOf returns the plan of a collective that does not go by the mapped algorithm.
func (x *Executor) planOf(shape *operation.Shape, largestOnHost int) *cachedPlan {
	return x.plans.get(planKey{call: shape.Call, inPlace: shape.InPlace}, shape, func() *plan.Plan {
		return x.config.Planner.PlanOnDevice(shape, algo.DeviceCall{Windows: x.paths.windows, LargestOnHost: largestOnHost})
	})
}

// planIfAllAreAlike returns the plan of the mapped algorithm for the case that every rank's call is like this one's.
func (x *Executor) planIfAllAreAlike(op *deviceOp) *cachedPlan {
	key := planKey{call: op.Call, inPlace: op.InPlace, members: "none can be mapped"}
	if op.mappable {
		key.members = "all can be mapped"
	}
	return x.plans.get(key, &op.Shape, func() *plan.Plan {
		return x.config.Planner.PlanMapped(slices.Repeat([]algo.Member{{Shape: &op.Shape, Mapped: op.mappable}}, x.size()))
	})
}

// mappedPlanOf returns the plan of a collective that goes by the mapped algorithm.
func (x *Executor) mappedPlanOf(members []algo.Member) *cachedPlan {
	forms := make([]byte, len(members))
	for rank, m := range members {
		if !m.Mapped {
			forms[rank] |= 1
		}
		if m.Shape.InPlace {
			forms[rank] |= 2
		}
	}
	own := members[x.config.Rank].Shape
	return x.plans.get(planKey{call: own.Call, members: string(forms)}, own, func() *plan.Plan {
		return x.config.Planner.PlanMapped(members)
	})
}

// exchangePlan returns the plan by which the ranks of this host all-gather descriptors of that many words.
func (c *planCache) exchangePlan(words int) *plan.Plan {
	if c.exchanges[words] == nil {
		if c.exchanges == nil {
			c.exchanges = make(map[int]*plan.Plan)
		}
		call := operation.Call{Kind: operation.AllGather, Type: elem.Uint64, Count: int64(words)}
		c.exchanges[words] = c.withinHost.Plan(&operation.Shape{Call: call})
	}
	return c.exchanges[words]
}
