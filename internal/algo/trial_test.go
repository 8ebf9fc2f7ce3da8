package algo

import (
	"fmt"
	"slices"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/topo"
)

// memory says where a trial's buffers are, and so which plans it runs.
type memory string

const (
	inHost         memory = ""
	shareable      memory = "shareable"
	withWindows    memory = "with windows"
	withoutWindows memory = "without windows"
	onOneGPU       memory = "on one GPU"
)

// trial is one collective on all ranks, for the checker to prove. It lays out the buffers by the kind's roles alone.
type trial struct {
	topology *topo.Topology
	tuning   Tuning
	call     operation.Call
	count    int // the elements in a block, or for a vector kind in the largest
	inPlace  bool
	memory   memory
	unmapped uint64                       // a bit for each rank on one GPU, or each shareable host, whose buffers cannot be mapped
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
			err = fmt.Errorf("%s\n%+v %+v, %d elements, in place %v, hosts %v, %s %b",
				v, t.call, t.tuning, t.count, t.inPlace, t.topology.Hosts, t.memory, t.unmapped)
		default:
			panic(v)
		}
	}()
	n := t.topology.Size()
	c := &checker{
		topology: t.topology, size: t.call.Type.Size(), base: uint64(t.count % plan.Slots),
		staging: map[area][]*cell{}, events: map[event]clock{}, waiting: make([][]*message, n*n), scratch: plan.ScratchSize,
		feedback: t.call.Feedback, packed: map[packedRun][]*cell{},
	}
	if t.memory != inHost && t.memory != shareable && !t.tuning.SomeLackGPUs {
		c.scratch = plan.RingSize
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

// shape returns a rank's shape, and where the blocks of its source and of its destination start.
func (t trial) shape(rank int) (shape *operation.Shape, srcStarts, dstStarts []int) {
	dstRole, srcRole := t.roles(rank)
	shape = &operation.Shape{Call: t.call, InPlace: t.inPlace, Own: t.blockSize(rank, rank)}
	shape.Src, srcStarts = t.layout(rank, srcRole, func(peer int) int { return t.blockSize(rank, peer) })
	shape.Dst, dstStarts = t.layout(rank, dstRole, func(peer int) int { return t.blockSize(peer, rank) })
	return shape, srcStarts, dstStarts
}

// plan returns a rank's plan.
func (t trial) plan(rank int) *plan.Plan {
	planner := NewPlanner(t.topology, rank, t.tuning)
	shape, _, _ := t.shape(rank)
	switch t.memory {
	case inHost:
		return planner.Plan(shape)
	case shareable:
		if t.unmapped>>t.topology.HostIndex(rank)&1 == 0 && t.offersOnHost(rank) {
			return planner.PlanZeroCopy(shape, t.inPlace)
		}
		return planner.Plan(shape)
	case withoutWindows:
		return planner.PlanOnDevice(shape, DeviceCall{})
	case withWindows:
		largest := 0
		for _, local := range t.topology.HostOf(rank) {
			for peer := 0; peer < t.topology.Size() && t.call.Kind.Pairwise(); peer++ {
				largest = max(largest, t.blockSize(local, peer), t.blockSize(peer, local))
			}
		}
		return planner.PlanOnDevice(shape, DeviceCall{Windows: true, LargestOnHost: largest * t.call.Type.Size()})
	}
	members := make([]Member, t.topology.Size())
	for rank := range members {
		shape, _, _ := t.shape(rank)
		members[rank] = Member{Shape: shape, Mapped: t.unmapped>>rank&1 == 0 && !OverwritesUnread(shape, len(members))}
	}
	return planner.PlanMapped(members)
}

// newRank makes a rank's plan and buffers, and fills its source with symbols.
func (t trial) newRank(c *checker, rank int) *checkedRank {
	r := &checkedRank{checker: c, rank: rank, clock: make(clock, t.topology.Size())}
	dstRole, srcRole := t.roles(rank)
	_, r.srcStarts, r.dstStarts = t.shape(rank)
	r.plan = t.plan(rank)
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
