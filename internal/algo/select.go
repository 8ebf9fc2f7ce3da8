package algo

import (
	"cmp"

	"github.com/tutti-ccl/tutti/internal/operation"
)

// This file chooses the algorithm for a collective. The table collectives lists the candidates for each kind, and
// selectAlgorithm takes the one with the lowest cost, unless the user has forced one or a special case applies. Both special
// cases are for host memory on a lone host: a tiny call is a one-shot exchange (exchange.go), and a medium one may go by single copy.

// algorithm is one way to do a collective.
type algorithm struct {
	name  string                     // one of names.All
	cost  func(*builder) nanoseconds // estimates the time of a call
	build func(*builder)             // adds this rank's steps to the plan
	suits func(*builder) bool        // reports whether the algorithm can do a call; nil if it can do any
}

// collective is what the planner knows about one kind of collective.
type collective struct {
	// algorithms are the candidates. The first is "direct", suits every call, and wins a tie.
	algorithms []algorithm
	// costOmitsStaging says that the candidates' costs leave out the work within a host, which is the same for all of them.
	costOmitsStaging bool
	// singleCopy bounds the calls on one host that are faster by single copy than through the staging buffer.
	singleCopy upTo
}

// upTo admits calls with at most that many ranks, and at most that many bytes in the larger buffer. Its zero admits none.
type upTo struct{ ranks, bytes int }

// collectives has a row for each kind of collective.
var collectives = [operation.Limit]collective{
	operation.Barrier:   {algorithms: reductions},
	operation.AllReduce: {algorithms: reductions, singleCopy: upTo{2, 1 << 20}},
	// A longer Reduce keeps both cores busy if it goes through the staging buffer.
	operation.Reduce: {algorithms: reductions, singleCopy: upTo{2, 256 << 10}},

	operation.Broadcast:      {algorithms: broadcasts, costOmitsStaging: true, singleCopy: upTo{4, 4 << 20}},
	operation.AllGather:      {algorithms: allGathers, costOmitsStaging: true, singleCopy: upTo{4, 8 << 20}},
	operation.AllGatherV:     {algorithms: allGathers, costOmitsStaging: true},
	operation.ReduceScatter:  {algorithms: reduceScatters, costOmitsStaging: true, singleCopy: upTo{2, 2 << 20}},
	operation.ReduceScatterV: {algorithms: reduceScatters, costOmitsStaging: true},

	operation.AllToAll:  {algorithms: only(pairwiseCost, orOnDevice(allToAll)), singleCopy: upTo{4, 8 << 20}},
	operation.AllToAllV: {algorithms: only(pairwiseCost, orOnDevice(allToAll))},
	operation.Gather:    {algorithms: only(pairwiseCost, orOnDevice(gather))},
	operation.GatherV:   {algorithms: only(pairwiseCost, orOnDevice(gather))},
	operation.Scatter:   {algorithms: only(pairwiseCost, orOnDevice(scatter))},
	operation.ScatterV:  {algorithms: only(pairwiseCost, orOnDevice(scatter))},
	operation.Agree:     {algorithms: only(pairwiseCost, moveNothing)},
}

// These are the candidates of the collectives that have several.
var (
	reductions = []algorithm{ // allreduce.go
		{name: "direct", cost: directReduction.cost, build: directReduction.build}, // one-shot
		{name: "tree", cost: treeReduction.cost, build: treeReduction.build},       // reduce, then broadcast
		{name: "slices", cost: slicesReduction.cost, build: slicesReduction.build}, // reduce-scatter + all-gather
		{name: "grid", cost: gridReduction.cost, build: gridReduction.build},       // the same in levels of four hosts
	}
	broadcasts = []algorithm{ // broadcast.go
		{name: "direct", cost: directBroadcast.cost, build: directBroadcast.build},
		{name: "tree", cost: treeBroadcast.cost, build: treeBroadcast.build},
		{name: "chain", cost: chainBroadcast.cost, build: chainBroadcast.build},
	}
	allGathers = []algorithm{ // allgather.go and allgather_doubling.go
		{name: "direct", cost: directAllGatherCost, build: directAllGather},
		{name: "tree", cost: doublingAllGatherCost, build: doublingAllGather, suits: doublingAllGatherSuits},
	}
	reduceScatters = []algorithm{ // reducescatter.go
		{name: "direct", cost: directReduceScatterCost, build: directReduceScatter},
		{name: "tree", cost: treeReduceScatterCost, build: treeReduceScatter, suits: treeReduceScatterSuits},
	}
)

// only returns the candidates of a collective that has one algorithm.
func only(cost func(*builder) nanoseconds, build func(*builder)) []algorithm {
	return []algorithm{{name: "direct", cost: cost, build: build}}
}

// moveNothing builds the plan of a collective that only takes a place in the order of calls.
func moveNothing(b *builder) { b.setStride(0, 0) }

// selectAlgorithm chooses the algorithm for b's call. If the call is to go by single copy, it also prepares b for that.
func (p *Planner) selectAlgorithm(b *builder) algorithm {
	c := &collectives[b.Kind]
	forced := p.tuning.Algorithm
	switch {
	case b.quantizes:
		return quantizedAlgorithm
	case b.onDevice || b.Feedback:
		return c.cheapest(b, forced)
	case forced == "" && p.tuning.SingleCopy && c.gainsFromSingleCopy(b):
		// The ranks act as separate hosts, so their data goes as messages, which the transport moves by single copy.
		// "direct" adds in the same order as a reduction through the staging buffer does, and so gives the same bits.
		b.Topology = p.flat
		b.chunkLimit = cmp.Or(b.chunkLimit, linkChunk)
		return c.algorithms[0]
	case (forced == "" || forced == "direct") && b.exchanges():
		return algorithm{name: "direct", build: exchange}
	default:
		return c.cheapest(b, forced)
	}
}

// cheapest returns the forced algorithm if the collective has it and it suits the call, and otherwise the cheapest that suits.
func (c *collective) cheapest(b *builder, forced string) algorithm {
	best := c.algorithms[0]
	if best.name == forced {
		return best
	}
	for _, a := range c.algorithms[1:] {
		if a.suits != nil && !a.suits(b) {
			continue
		}
		if a.name == forced {
			return a
		}
		if a.cost(b) < best.cost(b) {
			best = a
		}
	}
	return best
}

const (
	// minSingleCopy is the size of block below which the system call costs more than a second copy does.
	minSingleCopy = 16 << 10
	// minSingleCopyOversubscribed is higher, because the sender must also wait for a reader that has no core.
	minSingleCopyOversubscribed = 128 << 10
)

// gainsFromSingleCopy reports whether the ranks of a lone host should read each other's buffers, and not copy through
// the staging buffer.
//
// The table's upper bounds have two reasons. A large message comes from main memory, and there staging wins, because its
// extra copy stays in the cache and its final stores are non-temporal. Among many ranks, all read the one staged copy.
func (c *collective) gainsFromSingleCopy(b *builder) bool {
	if len(b.Hosts) > 1 || b.Size() == 1 {
		return false
	}
	least := minSingleCopy
	if b.RanksPerCore > 1 {
		least = minSingleCopyOversubscribed
	}
	return b.bytes() >= least && b.Size() <= c.singleCopy.ranks && b.totalBytes() <= c.singleCopy.bytes
}
