package algo

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// AllReduce, Reduce and Barrier (an AllReduce of nothing) share one scheme.
//
// A chunk is cut into lanes, and on each host every lane has a carrier. Ranks
// publish the lanes that they do not carry. A carrier reduces its lane from the
// host's slots, combines it with the same lane on the other hosts, and publishes
// the result for its host to copy. There are as many lanes as the largest host
// has ranks, so on a smaller host a rank carries several.
//
// With lanes, each rank reads and writes about three times the message, however
// many ranks there are. With one lane there is less to coordinate.
type reduction struct {
	lanes    bool // every rank carries, and hosts split a lane further between them
	exchange bool // the last level is done by everyone at once, which saves a hop
	radix    int  // hosts that combine in one level

	into plan.Place // where buildLanes leaves the result
}

const (
	// widestLevel is the number of hosts among which narrow floats are rounded only once.
	widestLevel = 64
	narrowLevel = 4
)

var tree = reduction{radix: narrowLevel}

var reductions = []algorithm{
	reduction{exchange: true, radix: widestLevel}.named("direct"),
	tree.named("tree"),
	reduction{lanes: true, radix: widestLevel}.named("slices"),
	reduction{lanes: true, radix: narrowLevel}.named("grid"),
}

func (r reduction) named(name string) algorithm {
	return algorithm{
		name:  name,
		cost:  func(b *builder) nanoseconds { return r.fitted(b).cost(b) },
		build: func(b *builder) { r.fitted(b).build(b) },
	}
}

// fitted adapts r to the call.
func (r reduction) fitted(b *builder) reduction {
	r.exchange = r.exchange && b.Kind != operation.Reduce
	if b.oneLevel {
		r.radix = topo.MaxRanks
	} else if b.Type.IsNarrow() {
		r.radix = widestLevel
	}
	return r
}

// flowsToRoot reports whether the root of one host reduces each chunk while the others publish the next.
func (r reduction) flowsToRoot(b *builder) bool {
	return b.Kind == operation.Reduce && !r.lanes && len(b.Hosts) == 1
}

func (r reduction) cost(b *builder) nanoseconds {
	size, ranks := b.bytes(), b.MaxLocalRanks()
	var within nanoseconds
	switch {
	case ranks == 1:
	case r.exchange && len(b.Hosts) == 1:
		within = b.meeting() + b.together(touching((ranks+2)*size)+int64(ranks)*boardLatency/8)
	case r.flowsToRoot(b):
		within = b.meeting() + max(b.together(touching(size)), touching(ranks*size))
	case r.lanes:
		within = 2*b.meeting() + b.together(touching(3*size)+int64(ranks)*boardLatency/4)
	default:
		within = 2*b.meeting() + b.together(touching(2*size)) + touching(ranks*size) + int64(ranks)*boardLatency/8
	}
	return within + r.costAcross(b, size)
}

func (r reduction) build(b *builder) {
	b.lastStage = r.stagesAcross(len(b.Hosts))
	limit := plan.SlotSize
	if len(b.Hosts) > 1 {
		limit = r.chunkAcross(b, b.depth())
	} else if r.flowsToRoot(b) {
		limit = b.flowChunk()
	}
	b.cut(b.bytes(), limit)
	b.stream = b.bytes() >= plan.NonTemporalFrom
	chunk := b.chunkOf(b.bytes())

	switch {
	case b.Size() == 1:
		b.reduce(dst, plan.Place{}, b.hostInputs(src, 0), chunk, true)
	case len(b.Hosts) == 1 && r.exchange:
		if b.plan.Rounds == 1 && chunk.Width < reduce.MinPortion {
			b.plan.OneShot = b.oneShot()
		}
		b.useBoard(chunk.Width, true)
		b.copy(b.slot(b.index(), 0), src, chunk)
		b.publish(0)
		b.await(0, others(b.index(), b.Size())...)
		b.reduce(dst, plan.Place{}, b.hostInputs(src, 0), chunk, true)
	default:
		r.into = dst
		r.buildLanes(b, chunk)
	}
}

// hostInputs lists the host's untouched data: this rank's at own, and the
// others' at an offset in their slots.
func (b *builder) hostInputs(own plan.Place, offset int) []plan.Input {
	inputs := make([]plan.Input, len(b.host()))
	for i, rank := range b.host() {
		inputs[i] = plan.Input{Place: b.slot(i, 0).Plus(offset), Ranks: 1, Origin: rank}
	}
	inputs[b.index()].Place = own
	return inputs
}

// carrier returns the rank of a host that carries a lane. A root carries the first.
func (b *builder) carrier(host []int, lane int) int {
	if root := int(b.Root); b.Kind.Rooted() && b.HostOf(root)[0] == host[0] {
		lane += b.Index(root)
	}
	return host[lane%len(host)]
}

func (r reduction) buildLanes(b *builder, chunk piece) {
	lanes := 1
	if r.lanes {
		lanes = b.MaxLocalRanks()
	}
	var carried, left []int
	for lane := range lanes {
		if b.carrier(b.host(), lane) == b.rank {
			carried = append(carried, lane)
		} else {
			left = append(left, lane)
		}
	}
	wants := b.Kind != operation.Reduce || b.isRoot()
	// Whether another rank of this host wants the results that this one carries.
	shares := len(b.host()) > 1 && (b.Kind != operation.Reduce || !b.isRoot() && b.HostOf(int(b.Root))[0] == b.host()[0])

	if len(b.host()) > 1 {
		b.useBoard(chunk.Width, len(left) > 0 || shares)
		for _, lane := range left {
			p := b.part(chunk, lane, lanes)
			b.copy(b.slot(b.index(), 0).Plus(p.start), src.Plus(p.start), p)
		}
		if len(left) > 0 {
			b.publish(0)
		}
		if len(carried) > 0 {
			b.await(0, others(b.index(), len(b.host()))...)
		}
	}
	for _, lane := range carried {
		b.stage = 0
		r.carry(b, lane, b.part(chunk, lane, lanes), wants, shares)
	}

	b.stage = b.lastStage
	if shares && len(carried) > 0 {
		b.publish(1)
	}
	if !wants {
		return
	}
	for _, lane := range left {
		p, owner := b.part(chunk, lane, lanes), b.Index(b.carrier(b.host(), lane))
		b.await(1, owner)
		b.copy(r.into.Plus(p.start), b.slot(owner, 1).Plus(p.start), p)
	}
}

// carry produces the result of one lane.
func (r reduction) carry(b *builder, lane int, p piece, wants, shares bool) {
	own, final := src.Plus(p.start), r.into.Plus(p.start)
	result := final
	switch {
	case shares:
		result = b.slot(b.index(), 1).Plus(p.start)
	case !wants:
		result = b.scratch(p)
	}
	if len(b.Hosts) == 1 {
		if shares && wants {
			b.reduce(final, result, b.hostInputs(own, p.start), p, true)
		} else {
			b.reduce(result, plan.Place{}, b.hostInputs(own, p.start), p, true)
		}
		return
	}

	if len(b.host()) > 1 {
		b.reduce(result, plan.Place{}, b.hostInputs(own, p.start), p, false)
		own = result
	}
	members := make([]member, len(b.Hosts))
	for i, host := range b.Hosts {
		members[i] = hostMember(b.carrier(host, lane), host)
	}
	target := everyone
	if b.Kind == operation.Reduce {
		target = b.HostIndex(int(b.Root))
	}
	r.across(b, members, b.HostIndex(b.rank), target, p, own, result)
	if b.stage = b.lastStage; wants {
		b.copy(final, result, p)
	}
}
