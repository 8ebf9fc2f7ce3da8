package algo

import (
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// trial is one collective on all ranks, for the checker to prove. It lays out the buffers by the kind's roles alone.
type trial struct {
	topology *topo.Topology
	tuning   Tuning
	call     operation.Call
	count    int // the elements in a block, or for a vector kind in the largest
	inPlace  bool
	tamper   func(rank int, p *plan.Plan) // if set, changes each plan before it runs
	inspect  func(*checker)               // if set, looks at the checker after the run
}

func (t trial) roles(rank int) (dst, src operation.Role) {
	return t.call.Kind.Roles(rank == int(t.call.Root))
}

// blockSize is the number of elements that go from one rank to another.
func (t trial) blockSize(from, to int) int {
	if !t.call.Kind.Vector() {
		return t.count
	}
	// The size can depend on the sender only if a destination has a block for each sender, and likewise on the receiver.
	dst, src := t.call.Kind.Roles(true)
	seed := 0
	if dst == operation.Blocked {
		seed += from
	}
	if src == operation.Blocked {
		seed += to
	}
	return seed * 5 % (t.count + 1)
}

// layout returns the layout of one of a rank's buffers. It also returns where each block starts, and then where the last ends.
func (t trial) layout(rank int, role operation.Role, size func(peer int) int) (l operation.Layout, starts []int) {
	peers := []int{rank}
	if role == operation.Blocked {
		peers = topo.AllRanks(t.topology.Size())
	}
	starts = []int{0}
	for i, peer := range peers {
		starts = append(starts, starts[i]+size(peer))
		if t.call.Kind.Vector() {
			l.Counts = append(l.Counts, size(peer))
		}
	}
	return l, starts
}

func newCells(n int) []*cell {
	cells, room := make([]*cell, n), make([]cell, n)
	for i := range cells {
		cells[i] = &room[i]
	}
	return cells
}

// prove runs the trial, and returns the first violation that the checker finds.
func (t trial) prove() (err error) {
	defer func() {
		switch v := recover().(type) {
		case nil:
		case violation:
			err = fmt.Errorf("%s\n%+v %+v, %d elements, in place %v, hosts %v", v, t.call, t.tuning, t.count, t.inPlace, t.topology.Hosts)
		default:
			panic(v)
		}
	}()
	n := t.topology.Size()
	c := &checker{
		topology: t.topology, size: t.call.Type.Size(), base: uint64(t.count % plan.Slots),
		staging: map[area][]*cell{}, events: map[event]clock{}, waiting: make([][]*message, n*n),
	}
	for rank := range n {
		c.ranks = append(c.ranks, t.newRank(c, rank))
	}
	c.run()
	t.checkResults(c)
	if t.inspect != nil {
		t.inspect(c)
	}
	return nil
}

// newRank makes a rank's plan and buffers, and fills its source with symbols.
func (t trial) newRank(c *checker, rank int) *checkedRank {
	r := &checkedRank{checker: c, rank: rank, clock: make(clock, t.topology.Size())}
	dstRole, srcRole := t.roles(rank)
	shape := operation.Shape{Call: t.call, InPlace: t.inPlace, Own: t.blockSize(rank, rank)}
	shape.Src, r.srcStarts = t.layout(rank, srcRole, func(peer int) int { return t.blockSize(rank, peer) })
	shape.Dst, r.dstStarts = t.layout(rank, dstRole, func(peer int) int { return t.blockSize(peer, rank) })
	r.plan = NewPlanner(t.topology, rank, t.tuning).Plan(&shape)
	r.transfers = make([]*message, r.plan.Rounds*r.plan.Transfers)
	if t.tamper != nil {
		t.tamper(rank, r.plan)
	}

	if srcRole != operation.Unused {
		r.src = newCells(slices.Max(r.srcStarts))
	}
	if dstRole != operation.Unused {
		r.dst = newCells(slices.Max(r.dstStarts))
	}
	switch {
	case !t.inPlace || srcRole == operation.Unused || dstRole == operation.Unused:
	case srcRole == dstRole:
		r.dst = r.src
	case srcRole == operation.Blocked:
		r.dst = r.src[r.srcStarts[rank]:][:len(r.dst)]
	default:
		r.src = r.dst[r.dstStarts[rank]:][:len(r.src)]
	}
	for position, cell := range r.src {
		cell.value = inputSymbol(rank, position)
	}
	return r
}
