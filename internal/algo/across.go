package algo

import (
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
)

// This file combines one lane across hosts.
//
// The members, one per host, form groups of up to radix. Within a group the
// lane is cut into shares, and the holder of each share gets it from the whole
// group and reduces it in one step. The holders of the same share in all groups
// then do the same among themselves, and the results come back the same way.
//
// With one share this is a tree: few messages, but its root handles radix times
// the data. With a share for each member, a host sends and receives twice the
// data, which is the least possible.

// member is a rank that stands for some ranks' data.
type member struct{ rank, ranks, origin int }

func hostMember(carrier int, host []int) member {
	if len(host) == 1 {
		return member{carrier, 1, carrier}
	}
	return member{carrier, len(host), plan.Partial}
}

// everyone is the target of a reduction whose result all members want.
const everyone = -1

// level divides members into groups whose sizes differ by at most one.
type level struct{ members, groups, shares int }

func (r reduction) level(members int) level {
	l := level{members: members, groups: divideUp(members, r.radix), shares: 1}
	if r.lanes {
		l.shares = members / l.groups
	}
	return l
}

func (l level) start(group int) int    { return divideUp(group*l.members, l.groups) }
func (l level) groupOf(member int) int { return member * l.groups / l.members }
func (l level) widest() int            { return divideUp(l.members, l.groups) }

// holder returns the member of a group that holds a share. The target holds the first.
func (l level) holder(group, share, target int) int {
	start := l.start(group)
	if target != everyone && l.groupOf(target) == group {
		share += target - start
	}
	return start + share%(l.start(group+1)-start)
}

func (r reduction) exchanges(l level) bool { return r.exchange && l.groups == 1 }

// levels lists the levels that combine that many members.
func (r reduction) levels(members int) (levels []level) {
	for ; members > 1; members = r.level(members).groups {
		levels = append(levels, r.level(members))
	}
	return levels
}

// stagesAcross counts the hops, up and down again.
func (r reduction) stagesAcross(members int) (stages int) {
	for _, l := range r.levels(members) {
		if stages += 2; r.exchanges(l) {
			stages--
		}
	}
	return stages
}

func (r reduction) costAcross(b *builder, size int) (cost nanoseconds) {
	if r.lanes {
		size /= b.MaxLocalRanks()
	}
	latency := b.hop()
	for _, l := range r.levels(len(b.Hosts)) {
		size /= l.shares
		hop := sending(l.widest()-1, size)
		switch {
		case r.exchanges(l):
			cost += latency + b.together(hop+touching(l.widest()*size))
		case r.lanes:
			cost += 2*latency + b.together(2*hop+touching(2*l.widest()*size))
		case b.Kind == operation.Reduce: // nothing comes down again
			cost += latency + hop + touching(l.widest()*size)
		default:
			cost += 2*latency + hop + hop/int64(min(b.RanksPerCore, 2)) + touching(l.widest()*size)
		}
	}
	return cost
}

// chunkAcross returns the largest chunk of which that many rounds at once fit the staging memory.
func (r reduction) chunkAcross(b *builder, depth int) int {
	const unit = 1 << 20
	levels := r.levels(len(b.Hosts))
	staged, share := 0, unit // scratch bytes for a chunk of one unit
	if b.Kind == operation.Reduce || b.Kind == operation.ReduceScatter {
		staged = unit // a result that has no other home
	}
	for _, l := range levels {
		share = divideUp(share, l.shares)
		staged += (l.widest() - 1) * share
	}
	// An eighth is kept back for shares that round up.
	limit := min(linkChunk*levels[0].shares, plan.ScratchSize*7/8/depth*unit/staged)
	if b.MaxLocalRanks() > 1 {
		limit = min(limit, plan.SlotSize)
	}
	return limit
}

// across reduces p from every member's in to the target's out, and this rank is
// member self. Out is working space on the other members, and may be in.
func (r reduction) across(b *builder, members []member, self, target int, p piece, in, out plan.Place) {
	l := r.level(len(members))
	group := l.groupOf(self)
	start := l.start(group)
	peers := members[start:l.start(group+1)]
	up, down := b.stage, b.stage+r.stagesAcross(len(members))-1

	if r.exchanges(l) {
		var sends []int
		for _, peer := range others(self, len(peers)) {
			sends = append(sends, b.send(peers[peer].rank, in, p))
		}
		inputs := b.collect(peers, self, p, in, out)
		b.wait(sends...) // out may be what they read
		b.reduce(out, plan.Place{}, inputs, p, true)
		return
	}

	wants := func(member int) bool { return target == everyone || target == member }
	for share := range l.shares {
		holder, part := l.holder(group, share, target), b.part(p, share, l.shares)
		from, to := in.Plus(part.start-p.start), out.Plus(part.start-p.start)
		b.stage = up
		if holder != self {
			b.send(members[holder].rank, from, part)
			if wants(self) {
				b.stage = down
				result := b.recv(members[holder].rank, to, part)
				b.stage++
				b.wait(result)
			}
			continue
		}

		b.reduce(to, plan.Place{}, b.collect(peers, self-start, part, from, to), part, false)
		if l.groups > 1 {
			holders := make([]member, l.groups)
			for g := range holders {
				holders[g] = member{rank: members[l.holder(g, share, target)].rank, origin: plan.Partial}
				for _, m := range members[l.start(g):l.start(g+1)] {
					holders[g].ranks += m.ranks
				}
			}
			above := target
			if target != everyone {
				above = l.groupOf(target)
			}
			r.across(b, holders, group, above, part, to, to)
		}
		b.stage = down
		for _, peer := range others(self-start, len(peers)) {
			if wants(start + peer) {
				b.send(peers[peer].rank, to, part)
			}
		}
	}
}

// collect receives p from the other members, moves on a stage, and returns everyone's data in the members' order.
// One input lands where the result will go, if that is free and will be cached, which leaves less for the cache to hold.
func (b *builder) collect(members []member, self int, p piece, own, result plan.Place) []plan.Input {
	inputs := make([]plan.Input, len(members))
	free := result != own && !b.InPlace && !b.stream // in place, src and dst are two names for the same memory
	var transfers []int
	for i, m := range members {
		place := own
		if i != self {
			if free {
				place, free = result, false
			} else {
				place = b.scratch(p)
			}
			transfers = append(transfers, b.recv(m.rank, place, p))
		}
		inputs[i] = plan.Input{Place: place, Ranks: m.ranks, Origin: m.origin}
	}
	b.stage++
	b.wait(transfers...)
	return inputs
}
