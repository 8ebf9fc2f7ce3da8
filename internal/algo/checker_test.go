package algo

import (
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// The checker runs all ranks' plans on symbols in place of numbers.
//
// Plans do not branch on data or timing, so if no two conflicting accesses are
// unordered, every schedule computes the same values, and if one schedule ends
// then all do. The checker therefore runs one schedule, with the least
// forgiving links (a send ends only when its receive has started), and proves
// with vector clocks that every conflict is ordered.

// symbol is the value of one element.
type symbol struct {
	ranks     [4]uint64 // whose inputs it combines; none if it was never written
	count     int       // how many those are
	position  int       // which of their elements
	order     uint64    // a hash of how they were combined
	roundings int
}

func inputSymbol(rank, position int) symbol {
	s := symbol{count: 1, position: position, order: uint64(rank)}
	s.ranks[rank/64] = 1 << (rank % 64)
	return s
}

// clock holds, for each rank, the last of its steps that is known to have happened.
type clock []int32

func (c clock) join(other clock) {
	for rank, time := range other[:len(c)] {
		c[rank] = max(c[rank], time)
	}
}

// access is a read or write, known to be over once any of its ends has happened.
type access struct{ ends [2]moment } // here, and for a send also at the receiver

// moment is a rank's step. Those count from 1, so the zero moment never comes.
type moment struct{ rank, time int32 }

func (m moment) before(c clock) bool { return m.time > 0 && c[m.rank] >= m.time }

func (a *access) before(c clock) bool {
	return a == nil || a.ends[0].before(c) || a.ends[1].before(c)
}

// cell is one element of memory, with the accesses to it that a later one must be ordered after.
type cell struct {
	value symbol
	write *access
	reads []*access
}

// message is one end of a transfer.
type message struct {
	cells     []*cell
	values    []symbol
	started   clock
	access    access
	partner   *message // set once it has been delivered
	receiving bool
}

// event is a rank's publication of a phase in a round.
type event struct{ rank, round, phase int }

const finished = -1 // the phase in which a rank retires a round

// area is a slot, or the scratch of one round.
type area struct {
	space             plan.Space
	rank, ring, phase int
}

// checker holds the state that the ranks of one trial share.
type checker struct {
	topology *topo.Topology
	size     int    // of an element
	base     uint64 // the staging buffer's round at the start
	ranks    []*checkedRank
	staging  map[area][]*cell
	events   map[event]clock
	waiting  [][]*message // by sender and receiver: started at one end only
}

// checkedRank interprets one rank's plan.
type checkedRank struct {
	*checker
	rank                 int
	plan                 *plan.Plan
	src, dst             []*cell
	srcStarts, dstStarts []int // where each block of src and dst starts, and then where the last ends
	clock                clock
	tick, next           int
	transfers            []*message // by round and number
}

func (r *checkedRank) now() moment { return moment{int32(r.rank), r.clock[r.rank]} }

func (r *checkedRank) transfersOf(round int) []*message {
	return r.transfers[round*r.plan.Transfers:][:r.plan.Transfers]
}

// violation is the value with which must panics, and which trial.prove turns into an error.
type violation string

func must(ok bool, format string, args ...any) {
	if !ok {
		panic(violation(fmt.Sprintf(format, args...)))
	}
}

func (c *checker) run() {
	for moved := true; moved; {
		moved = false
		for _, r := range c.ranks {
			for r.advance() {
				moved = true
			}
		}
	}
	for _, r := range c.ranks {
		must(r.done(), "deadlock: rank %d is stuck at step %d of tick %d", r.rank, r.next, r.tick)
		must(r.plan.Scratch*r.plan.Depth <= plan.ScratchSize, "rank %d needs too much scratch", r.rank)
		first := c.ranks[c.topology.HostOf(r.rank)[0]].plan
		sameRounds := r.plan.Rounds == first.Rounds && r.plan.SlotStride == first.SlotStride
		must(r.plan.UsesStaging == first.UsesStaging && (!first.UsesStaging || sameRounds),
			"rank %d is out of step with its staging buffer", r.rank)
	}
}

func (r *checkedRank) done() bool { return r.tick == r.plan.Rounds+r.plan.Depth-1 }

func (r *checkedRank) advance() bool {
	if r.done() {
		return false
	}
	r.clock[r.rank]++
	if r.next == len(r.plan.Steps) {
		if round := r.tick - r.plan.Depth + 1; round >= 0 {
			if !r.wait(round, topo.AllRanks(r.plan.Transfers)) {
				return false
			}
			r.events[event{r.rank, round, finished}] = slices.Clone(r.clock)
		}
		r.tick++
		r.next = 0
		return true
	}
	step := &r.plan.Steps[r.next]
	must(step.Lag < r.plan.Depth, "a step lags past the depth")
	if round := r.tick - step.Lag; round >= 0 && round < r.plan.Rounds && !r.perform(step, round) {
		return false
	}
	r.next++
	return true
}

func (r *checkedRank) perform(step *plan.Step, round int) bool {
	size := r.plan.Size(step, round)
	switch step.Action {
	case plan.Copy:
		now := &access{ends: [2]moment{r.now()}}
		if step.AlsoTo.Space != plan.Nowhere {
			write(r.writable(step.AlsoTo, round, size), read(r.cells(step.From, round, size), r.clock, now), r.clock, now)
		}
		if from, to := r.cells(step.From, round, size), r.writable(step.To, round, size); !slices.Equal(from, to) {
			write(to, read(from, r.clock, now), r.clock, now)
		}
	case plan.Reduce:
		now, result := &access{ends: [2]moment{r.now()}}, make([]symbol, size/r.size)
		for _, input := range step.Inputs {
			for i, value := range read(r.cells(input.Place, round, size), r.clock, now) {
				result[i] = combine(result[i], value, input)
			}
		}
		write(r.writable(step.To, round, size), result, r.clock, now)
		if step.AlsoTo.Space != plan.Nowhere {
			write(r.writable(step.AlsoTo, round, size), result, r.clock, now)
		}
	case plan.Send, plan.Recv:
		if size > 0 || round == 0 {
			r.start(step, round, size)
		}
	case plan.Wait:
		return r.wait(round, step.List)
	case plan.Claim:
		return r.claim(round)
	case plan.Publish:
		claimed := slices.ContainsFunc(r.plan.Steps[:r.next], func(s plan.Step) bool { return s.Action == plan.Claim })
		must(claimed, "published without a claim")
		r.events[event{r.rank, round, step.Phase}] = slices.Clone(r.clock)
	case plan.Await:
		return r.observe(step.List, round, step.Phase)
	}
	return true
}

// claim waits for the round whose end frees a slot, if that is one of this plan's.
func (r *checkedRank) claim(round int) bool {
	needed := 0
	for r.plan.StagingRound(r.base, needed)+plan.Slots <= r.plan.StagingRound(r.base, round) {
		needed++
	}
	return needed == 0 || r.observe(topo.AllRanks(len(r.topology.HostOf(r.rank))), needed-1, finished)
}

func combine(sum, value symbol, input plan.Input) symbol {
	must(value.count == input.Ranks, "an input is weighted by the wrong number of ranks")
	untouched := input.Origin != plan.Partial
	must(untouched == (value.roundings == 0) && (!untouched || value == inputSymbol(input.Origin, value.position)),
		"an input has the wrong origin")
	must(sum.count == 0 || sum.position == value.position, "elements %d and %d are combined", sum.position, value.position)
	for i, word := range value.ranks {
		must(sum.ranks[i]&word == 0, "an input is counted twice")
		sum.ranks[i] |= word
	}
	sum.count += value.count
	sum.position = value.position
	sum.order = operation.Mix(sum.order, value.order)
	sum.roundings = max(sum.roundings, value.roundings+1)
	return sum
}

func (r *checkedRank) observe(owners []int, round, phase int) bool {
	for _, owner := range owners {
		seen, ok := r.events[event{r.topology.HostOf(r.rank)[owner], round, phase}]
		if !ok {
			return false
		}
		r.clock.join(seen)
	}
	return true
}

func (r *checkedRank) start(step *plan.Step, round, size int) {
	must(slices.Contains(r.plan.Peers, step.Peer), "rank %d is not among the peers", step.Peer)
	m := &message{started: slices.Clone(r.clock), receiving: step.Action == plan.Recv}
	r.transfersOf(round)[step.Transfer] = m
	link := r.rank*len(r.ranks) + step.Peer
	if m.receiving {
		link = step.Peer*len(r.ranks) + r.rank
		m.cells = r.writable(step.To, round, size)
	} else {
		m.values = read(r.cells(step.From, round, size), r.clock, &m.access)
	}
	queue := r.waiting[link]
	if len(queue) == 0 || queue[0].receiving == m.receiving {
		r.waiting[link] = append(queue, m)
		return
	}
	send, recv := queue[0], m
	r.waiting[link] = queue[1:]
	if send.receiving {
		send, recv = recv, send
	}
	must(len(send.values) == len(recv.cells), "%d elements were sent where %d were expected", len(send.values), len(recv.cells))
	send.partner, recv.partner = recv, send
	recv.started.join(send.started)
	write(recv.cells, send.values, recv.started, &recv.access)
}

// wait learns nothing from the end of a send, which a link may have buffered.
func (r *checkedRank) wait(round int, transfers []int) bool {
	open := r.transfersOf(round)
	for _, transfer := range transfers {
		m := open[transfer]
		if m == nil {
			continue
		}
		if m.partner == nil {
			return false
		}
		m.access.ends[0] = r.now()
		if m.receiving {
			m.partner.access.ends[1] = r.now()
			r.clock.join(m.started)
		}
		open[transfer] = nil
	}
	return true
}

func (r *checkedRank) writable(p plan.Place, round, size int) []*cell {
	must(p.Space != plan.Src, "the source is written")
	must(p.Space < plan.Slot || p.Owner == r.topology.Index(r.rank), "another rank's slot is written")
	return r.cells(p, round, size)
}

func (r *checkedRank) cells(p plan.Place, round, size int) []*cell {
	if size == 0 {
		return nil
	}
	must(p.Offset%r.size == 0 && size%r.size == 0, "an element is split")
	if p.Space == plan.Src || p.Space == plan.Dst {
		buffer := r.dst
		if p.Space == plan.Src {
			buffer = r.src
		}
		start := (p.Offset + round*r.plan.Stride) / r.size
		must(start+size/r.size <= len(buffer), "rank %d goes past its buffer", r.rank)
		return buffer[start:][:size/r.size]
	}
	key, limit := area{p.Space, r.rank, round % r.plan.Depth, p.Phase}, r.plan.Scratch
	if p.Space != plan.Scratch {
		key.rank = r.topology.HostOf(r.rank)[p.Owner]
		key.ring = int(r.plan.StagingRound(r.base, round) % plan.Slots)
		limit = plan.SlotSize
	}
	if p.Space == plan.Inline {
		limit = plan.InlineSize
	}
	must(p.Offset+size <= limit, "staging memory overflows")
	start, end := p.Offset/r.size, (p.Offset+size)/r.size
	if have := r.staging[key]; len(have) < end {
		r.staging[key] = append(have, newCells(max(end, 2*len(have))-len(have))...)
	}
	return r.staging[key][start:end]
}

func read(cells []*cell, at clock, by *access) []symbol {
	values := make([]symbol, len(cells))
	for i, c := range cells {
		must(c.value.count > 0, "a read of what was never written")
		must(c.write.before(at), "a read races with a write")
		values[i] = c.value
		c.reads = append(c.reads, by)
	}
	return values
}

func write(cells []*cell, values []symbol, at clock, by *access) {
	for i, c := range cells {
		must(c.write.before(at), "two writes race")
		for _, earlier := range c.reads {
			must(earlier.before(at), "a write races with a read")
		}
		c.value = values[i]
		c.write = by
		c.reads = c.reads[:0]
	}
}
