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
//
// In a device plan the tasks of a tick are not ordered among themselves, and
// the only order between the ranks of a host is their lockstep.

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
	// losses is the number of roundings whose error an element of a source holds, once it has been overwritten.
	losses int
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

const (
	finished = -1 // the phase in which a rank retires a round
	readAll  = -3 // the phase, of round 0, in which it has finished a zero-copy plan
	ticked   = -2 // the phase in which it has run the tasks of a tick, whose number stands for the round
)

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
	feedback bool         // the sources are to get what the roundings lost
	packed   map[packedRun][]*cell
	scratch  int // the most scratch space that a rank may use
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
	ranTasks             bool       // of this tick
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
	for range 2 { // all arrive at the barrier, and then all pass it
		for _, r := range c.ranks {
			if r.plan.ZeroCopy && r.done() {
				r.finishReading()
			}
		}
	}
	for _, r := range c.ranks {
		must(r.done(), "deadlock: rank %d is stuck at step %d of tick %d", r.rank, r.next, r.tick)
		must(scratchOf(r.plan) <= c.scratch, "rank %d needs too much scratch", r.rank)
		first := c.ranks[c.topology.HostOf(r.rank)[0]].plan
		sameRounds := r.plan.Rounds == first.Rounds && r.plan.SlotStride == first.SlotStride &&
			(!first.OnDevice || r.plan.Depth == first.Depth)
		must(r.plan.UsesStaging == first.UsesStaging && (!first.UsesStaging || sameRounds),
			"rank %d is out of step with its staging buffer", r.rank)
		for _, cell := range slices.Concat(r.src, r.dst) {
			over := cell.write.before(r.clock) && !slices.ContainsFunc(cell.reads, func(a *access) bool { return !a.before(r.clock) })
			must(over, "rank %d ends while its buffers are in use", r.rank)
		}
	}
}

// scratchOf returns the scratch space that all the rounds of a plan take at once.
func scratchOf(p *plan.Plan) int { return p.Scratch * min(p.Depth, p.Rounds) }

func (r *checkedRank) done() bool { return r.tick == r.plan.Ticks() }

func (r *checkedRank) advance() bool {
	if r.done() {
		return false
	}
	r.clock[r.rank]++
	if r.plan.OnDevice && r.next == r.plan.FirstTask && !r.ranTasks {
		return r.runTasks()
	}
	if r.next == len(r.plan.Steps) {
		if round := r.tick - r.plan.Depth + 1; round >= 0 {
			if !r.wait(round, topo.AllRanks(r.plan.Transfers)) {
				return false
			}
			r.events[event{r.rank, round, finished}] = slices.Clone(r.clock)
		}
		r.tick++
		r.next, r.ranTasks = 0, false
		return true
	}
	step := &r.plan.Steps[r.next]
	if r.plan.OnDevice {
		inRing := step.From.Space == plan.Scratch || step.To.Space == plan.Scratch
		must(step.Action == plan.Wait || partOfTick(step) != 0 && inRing, "the host has a step that only the GPU can run")
	}
	must(step.Lag < r.plan.Depth, "a step lags past the depth")
	if round := r.tick - step.Lag; round >= 0 && round < r.plan.Rounds && !r.perform(step, round) {
		return false
	}
	r.next++
	return true
}

// runTasks runs the tasks of a device plan's tick, or reports false if a rank of the host has yet to finish those of the last.
func (r *checkedRank) runTasks() bool {
	if r.plan.UsesStaging && r.tick > 0 && !r.observe(topo.AllRanks(len(r.topology.HostOf(r.rank))), r.tick-1, ticked) {
		return false
	}
	end := moment{int32(r.rank), r.clock[r.rank] + 1}
	for i := range r.plan.Tasks() {
		task := &r.plan.Tasks()[i]
		must(task.Lag < r.plan.Depth && partOfTick(task) == 0, "a task lags past the depth, or is no task")
		r.compute(task, r.tick-task.Lag, r.plan.SizeAt(task, r.tick), end)
	}
	r.clock[r.rank]++
	r.events[event{r.rank, r.tick, ticked}] = slices.Clone(r.clock)
	r.next, r.ranTasks = r.plan.EndTask, true
	return true
}

// compute runs a copy or a reduction, which is over at the moment end.
func (r *checkedRank) compute(step *plan.Step, round, size int, end moment) {
	by := &access{ends: [2]moment{end}}
	var from []*cell
	var result []symbol
	if step.Action == plan.Copy {
		from = r.cells(step.From, round, size)
	} else {
		result = make([]symbol, size/r.size)
	}
	for _, input := range step.Inputs {
		for i, value := range read(r.cells(input.Place, round, size), r.clock, by) {
			result[i] = combine(result[i], value, input)
		}
	}
	r.checkRounding(step, round, result, by)
	for place := range step.Outputs {
		to := r.writable(place, round, size)
		if slices.Equal(from, to) { // a copy in place is left out
			continue
		}
		if result == nil {
			result = read(from, r.clock, by)
		}
		write(to, result, r.clock, by)
	}
}

func (r *checkedRank) perform(step *plan.Step, round int) bool {
	size := r.plan.Size(step, round)
	switch step.Action {
	case plan.Copy, plan.Reduce, plan.Pack, plan.Unpack, plan.Clear:
		r.compute(step, round, size, r.now())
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
	must((p.Space != plan.Src || r.feedback) && p.Space != plan.MappedSrc, "the source is written")
	must(r.plan.Algorithm == "mapped" || p.Space < plan.Slot || p.Owner == r.topology.Index(r.rank), "another rank's slot is written")
	return r.cells(p, round, size)
}

func (r *checkedRank) cells(p plan.Place, round, size int) []*cell {
	if size == 0 {
		return nil
	}
	if p.Packed {
		return r.packedCells(p, round, size)
	}
	must(p.Offset%r.size == 0 && size%r.size == 0, "an element is split")
	if buffer, isBuffer := r.buffer(p); isBuffer {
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
	if p.Space == plan.Slot && r.plan.OnDevice {
		must(r.plan.UsesStaging, "a plan that is not in lockstep uses a window")
		key.ring, limit = round%plan.WindowSlots, plan.WindowSlotSize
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

// buffer returns the source or the destination that a place lies in, if it lies in one.
func (r *checkedRank) buffer(p plan.Place) (buffer []*cell, isBuffer bool) {
	switch p.Space {
	case plan.Src:
		return r.src, true
	case plan.Dst:
		return r.dst, true
	case plan.MappedSrc:
		return r.ranks[r.topology.HostOf(r.rank)[p.Owner]].src, true
	case plan.MappedDst:
		return r.ranks[r.topology.HostOf(r.rank)[p.Owner]].dst, true
	}
	return nil, false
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
			must(earlier == by || earlier.before(at), "a write races with a read")
		}
		c.value = values[i]
		c.write = by
		c.reads = c.reads[:0]
	}
}
