package algo

import "github.com/tutti-ccl/tutti/internal/plan"

// This file combines one shard of a reduction across hosts.
//
// The participants are the shard's local leaders, one for each host. They form groups of at most radix. Within a group
// the shard is cut into parts, and each part has a reducer, which receives it from the whole group and reduces it in one
// step. That is one level. The reducers of the same part in all groups are the participants of the next level, and the
// results come back down the same way.
//
// With one part, this is a reduce and a broadcast on a k-ary tree. It takes few messages, but the top of the tree handles
// radix times the data. With a part for each participant, it is a recursive reduce-scatter + all-gather (Rabenseifner's
// algorithm, in radix k). Each host then sends and receives twice the data, which is the least possible.

// participant is a rank whose input to a reduction stands for the data of one or more ranks.
type participant struct {
	rank   int
	ranks  int // how many ranks' data it has
	origin int // the rank whose original data it has, or plan.Partial
}

// leadersOf returns the local leaders of a shard, by host. Each stands for its whole host.
func (b *builder) leadersOf(shard int) []participant {
	leaders := make([]participant, len(b.Hosts))
	for i, host := range b.Hosts {
		leaders[i] = participant{rank: b.localLeader(host, shard), ranks: len(host), origin: plan.Partial}
		if len(host) == 1 {
			leaders[i].origin = host[0]
		}
	}
	return leaders
}

// everyone is the target of a reduction whose result all participants want.
const everyone = -1

// level divides some participants into consecutive groups whose sizes differ by at most one.
type level struct{ participants, groups, parts int }

func (r reduction) level(participants int) level {
	l := level{participants: participants, groups: divideUp(participants, r.radix), parts: 1}
	if r.sharded {
		l.parts = participants / l.groups
	}
	return l
}

func (l level) start(group int) int         { return divideUp(group*l.participants, l.groups) }
func (l level) groupOf(participant int) int { return participant * l.groups / l.participants }
func (l level) largestGroup() int           { return divideUp(l.participants, l.groups) }

// reducer returns the participant that reduces a part for a group. In its own group, the target reduces the first part.
func (l level) reducer(group, part, target int) int {
	start := l.start(group)
	if target != everyone && l.groupOf(target) == group {
		part += target - start
	}
	return start + part%(l.start(group+1)-start)
}

// reducers returns the reducers of a part in all groups, which are the participants of the next level.
func (l level) reducers(participants []participant, part, target int) []participant {
	reducers := make([]participant, l.groups)
	for group := range reducers {
		reducers[group] = participant{rank: participants[l.reducer(group, part, target)].rank, origin: plan.Partial}
		for _, p := range participants[l.start(group):l.start(group+1)] {
			reducers[group].ranks += p.ranks
		}
	}
	return reducers
}

// isAllPairs reports whether every participant of a level reduces everything, so that nothing has to come back down.
func (r reduction) isAllPairs(l level) bool { return r.allPairs && l.groups == 1 }

// levels lists the levels that combine that many hosts, from the bottom up.
func (r reduction) levels(hosts int) (levels []level) {
	for n := hosts; n > 1; n = r.level(n).groups {
		levels = append(levels, r.level(n))
	}
	return levels
}

// interHostStages counts the hops among that many hosts, up and down again.
func (r reduction) interHostStages(hosts int) (stages int) {
	for _, l := range r.levels(hosts) {
		if r.isAllPairs(l) {
			stages++
		} else {
			stages += 2
		}
	}
	return stages
}

// interHostCost is the time that it takes to combine size bytes across the hosts.
func (r reduction) interHostCost(b *builder, size int) (cost nanoseconds) {
	if r.sharded {
		size /= b.MaxLocalRanks()
	}
	latency := b.hopTime()
	for _, l := range r.levels(len(b.Hosts)) {
		size /= l.parts
		sends := sendTime(l.largestGroup()-1, size)
		inputs := l.largestGroup() * size
		switch {
		case r.isAllPairs(l):
			cost += latency + b.onAllRanks(sends+memoryTime(inputs))
		case r.sharded:
			cost += 2*latency + b.onAllRanks(2*sends+memoryTime(2*inputs))
		case b.Kind.Rooted(): // nothing comes down again
			cost += latency + sends + memoryTime(inputs)
		default:
			cost += 2*latency + sends + sends/int64(min(b.RanksPerCore, 2)) + memoryTime(inputs)
		}
	}
	return cost
}

// interHostChunk returns the largest chunk for which depth rounds at once fit in the scratch memory and in a slot.
func (r reduction) interHostChunk(b *builder, depth int) int {
	const unit = 1 << 20
	levels := r.levels(len(b.Hosts))
	scratch := 0 // the bytes that a chunk of one unit needs
	if !b.everyDstHoldsResult() || b.onDevice {
		scratch = unit
	}
	part := unit
	for _, l := range levels {
		part = divideUp(part, l.parts)
		scratch += (l.largestGroup() - 1) * part
	}
	// An eighth of the memory is kept back for parts that round up.
	limit := min(b.limits.linkChunk*levels[0].parts, b.limits.scratch*7/8/depth*unit/scratch)
	if b.onDevice && r.sharded { // a rank's ring holds only the shards that it leads
		limit = limit / b.mostLed(b.MaxLocalRanks()) * b.MaxLocalRanks()
	}
	if b.MaxLocalRanks() > 1 {
		limit = min(limit, b.limits.slot)
	}
	return limit
}

// everyDstHoldsResult reports whether every rank has a destination as large as the source that it reduces.
func (b *builder) everyDstHoldsResult() bool {
	dstRole, srcRole := b.Kind.Roles(false)
	return dstRole == srcRole
}

// reduceAcrossHosts reduces piece p from every participant's in to the target's out. This rank is participant self.
// The other participants use out as working space. The places in and out may be the same.
func (r reduction) reduceAcrossHosts(b *builder, participants []participant, self, target int, p piece, in, out plan.Place) {
	l := r.level(len(participants))
	if r.isAllPairs(l) {
		reduceAllPairs(b, participants, self, p, in, out)
		return
	}
	group := l.groupOf(self)
	start := l.start(group)
	peers := participants[start:l.start(group+1)]
	up := b.stage
	down := up + r.interHostStages(len(participants)) - 1
	wants := func(participant int) bool { return target == everyone || target == participant }

	for i := range l.parts {
		reducer := l.reducer(group, i, target)
		part := b.part(p, i, l.parts)
		from, to := in.Plus(part.start-p.start), out.Plus(part.start-p.start)
		b.stage = up
		if reducer != self {
			b.send(participants[reducer].rank, from, part)
			if wants(self) {
				b.stage = down
				result := b.recv(participants[reducer].rank, to, part)
				b.stage++
				b.wait(result)
			}
			continue
		}

		inputs := b.receiveInputs(peers, self-start, part, from, to)
		b.reduce(to, nowhere, inputs, part, false)
		if l.groups > 1 {
			nextTarget := everyone
			if target != everyone {
				nextTarget = l.groupOf(target)
			}
			r.reduceAcrossHosts(b, l.reducers(participants, i, target), group, nextTarget, part, to, to)
		}
		b.stage = down
		for _, peer := range others(self-start, len(peers)) {
			if wants(start + peer) {
				b.send(peers[peer].rank, to, part)
			}
		}
	}
}

// reduceAllPairs has every participant send piece p of its in to all the others, and reduce what it gets into its out.
func reduceAllPairs(b *builder, participants []participant, self int, p piece, in, out plan.Place) {
	var sends []int
	for _, peer := range others(self, len(participants)) {
		sends = append(sends, b.send(participants[peer].rank, in, p))
	}
	inputs := b.receiveInputs(participants, self, p, in, out)
	b.wait(sends...) // the reduction may overwrite what they read
	b.reduce(out, nowhere, inputs, p, true)
}

// receiveInputs is receiveInto for a reduction into result.
//
// One input is received where the result will go, which leaves less for the cache to hold. That needs the place to be
// free, which it may not be in place, where src and dst name the same memory. It is pointless if the result bypasses the
// cache, and impossible in device memory.
func (b *builder) receiveInputs(participants []participant, self int, p piece, own, result plan.Place) []plan.Input {
	resultIsFree := result != own && !b.InPlace && !b.nonTemporal && !b.onDevice
	return b.receiveInto(participants, self, p, own, func() plan.Place {
		if resultIsFree {
			resultIsFree = false
			return result
		}
		return b.scratch(p)
	})
}

// receiveInto receives piece p from each other participant into a new place, moves on to the next stage, and waits for the pieces
// there. It returns the inputs of all participants in their order, with this rank's at own.
func (b *builder) receiveInto(participants []participant, self int, p piece, own plan.Place, newPlace func() plan.Place) []plan.Input {
	inputs := make([]plan.Input, len(participants))
	var transfers []int
	for i, from := range participants {
		inputs[i] = plan.Input{Place: own, Ranks: from.ranks, Origin: from.origin}
		if i != self {
			inputs[i].Place = newPlace()
			transfers = append(transfers, b.recv(from.rank, inputs[i].Place, p))
		}
	}
	b.stage++
	b.wait(transfers...)
	return inputs
}
