package exec

import (
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// prepareCollective settles how a collective will run, and returns what that takes.
func (x *Executor) prepareCollective(op *deviceOp) demand {
	if !op.Kind.MovesData() {
		return demand{}
	}
	if x.isMapped(&op.Shape) {
		return x.prepareMapped(op)
	}
	op.plan = x.planOf(&op.Shape, 0) // a pairwise call is planned again once the ranks have exchanged their counts
	d := demand{needs: needs{window: op.plan.UsesStaging, ring: op.plan.Transfers > 0}, jobs: op.plan.Ticks()}
	d.blocks = min(blocksFor(op.plan.rows), x.paths.linkBlocks)
	return d
}

// collective is the program of a collective, unless it takes the fast path.
//
// First the ranks of the host all-gather their descriptors, if the plan depends on those.
// Once the stream has reached the collective, the engine runs the plan, and has the program run the tasks of each tick.
type collective struct {
	*batch
	op     *deviceOp
	engine *engine.Op
	state  collectiveState
	part   engine.Op

	descriptors *descriptors // nil unless the ranks exchange them
	plan        *cachedPlan
	mapped      bool
	addresses   *addresses
	mirror      *mirror // nil unless the scratch space is on the GPU

	tick   int        // the next whose tasks are to be given to the worker
	ticket gpu.Ticket // of the last that have been
}

type collectiveState int

const (
	awaitingStream collectiveState = iota
	exchanging                     // the engine is moving the descriptors
	planned                        // the plan is known, and waits for the stream
	following                      // the engine is running the plan
)

// Next implements engine.Program.
func (p *collective) Next() engine.Turn {
	x := p.executor
	switch p.state {
	case awaitingStream:
		switch {
		case p.hasTurn():
			return p.begin()
		case p.mayExchangeEarly():
			turn := p.begin()
			turn.Early = p.worker
			return turn
		}
		return x.wait()

	case exchanging:
		if mismatch := p.descriptors.checkCounts(); mismatch != nil {
			return engine.Turn{Failure: mismatch}
		}
		if err := p.planWithDescriptors(); err != nil {
			return x.failOr(err)
		}
		p.state = planned
		fallthrough

	case planned:
		if !p.arrived() {
			return x.wait()
		}
		return p.follow()
	}
	if p.mapped {
		p.exposed--
	}
	if p.inLockstep() {
		x.ticks[p.count()] += uint32(p.plan.Ticks())
	}
	if p.raisesFlags() {
		x.inLockstep.Store(true) // every window is mapped, and every flag in this one has been written
	}
	return engine.Turn{Done: true}
}

func (p *collective) begin() engine.Turn {
	x, op := p.executor, p.op
	if !op.Kind.MovesData() { // the engine has its plan, which is the same in any memory
		p.state, p.part.Call = following, op.Call
		return engine.Turn{Part: &p.part}
	}
	if op.factor != nil {
		p.engine.Factor = reduce.Value(unsafe.Pointer(op.factor), op.Type)
	}
	p.plan, p.mapped, p.addresses = op.plan, x.isMapped(&op.Shape), &x.addresses
	// The factors of a ScaledSum come with the call signatures, which only the exchange carries within a host.
	if !p.mapped && (!p.plan.UsesStaging || !op.Kind.Pairwise() && op.Op != reduce.ScaledSum) {
		return p.follow()
	}
	if p.mapped {
		p.exposed++
	}
	p.state = exchanging
	p.descriptors = x.describe(op)
	p.part.Out, p.part.In = unsafe.Pointer(p.descriptors.of(0)), unsafe.Pointer(p.descriptors.of(ownDescriptor))
	return engine.Turn{Part: &p.part, Plan: x.plans.exchangePlan(p.descriptors.stride)}
}

func (p *collective) planWithDescriptors() error {
	if p.mapped {
		return p.planMapped()
	}
	if p.op.Kind.Pairwise() {
		p.plan = p.executor.planOf(&p.op.Shape, p.descriptors.largestBlock())
	}
	return nil
}

func (p *collective) follow() engine.Turn {
	if p.mapped && p.inLockstep() {
		p.executor.announceArrival()
	}
	p.state = following
	p.addresses.src, p.addresses.dst = p.op.srcAt(), p.op.dstAt()
	if p.plan.Transfers > 0 {
		p.placeScratch()
	}
	return engine.Turn{Part: &p.part, Plan: p.plan.Plan, Tasks: p}
}

func (p *collective) inLockstep() bool {
	return p.plan != nil && p.plan.UsesStaging && len(p.executor.peers) > 1
}

// raisesFlags reports whether peers may be on the fast path, and so need this rank's flag in their windows.
func (p *collective) raisesFlags() bool {
	return p.inLockstep() && !p.mapped && p.executor.paths.lockstep
}

func (p *collective) count() tickCount {
	if p.mapped {
		return mappedTicks
	}
	return windowTicks
}

// flagAfter returns this rank's flag once it has run that many of the plan's ticks.
func (p *collective) flagAfter(ticks int) gpu.Flag {
	var signature uint32
	if ticks > 0 && ticks < p.plan.Ticks() && !p.mapped { // the exchange has compared the calls of a mapped collective
		signature = gpu.Signature(p.plan.fingerprint, p.hostCollectives)
	}
	return gpu.NewFlag(p.executor.ticks[p.count()]+uint32(ticks), signature)
}

// Ring implements engine.TaskRunner.
func (p *collective) Ring() unsafe.Pointer {
	return unsafe.Pointer(unsafe.SliceData(p.executor.memory.ring.Load().Bytes))
}

// RunTasks implements engine.TaskRunner.
func (p *collective) RunTasks(tick int, factors []float64) engine.Turn {
	x := p.executor
	if tick == p.tick {
		if turn := p.awaitTick(); !turn.Done {
			return turn
		}
		if turn := p.mirror.awaitArrivals(); !turn.Done {
			return turn
		}
		p.addTasks(factors)
		if tick == p.lastTickWithJob() && p.mirror == nil { // a mirror may need the worker for as long as anything is sent
			if p.kernelMayRelease() {
				p.ticket = p.worker.AddRelease()
			}
			p.noMoreTasks(p.op)
		}
		p.tick++
	}
	if turn := p.awaitTicket(p.ticket); !turn.Done {
		return turn
	}
	if p.inLockstep() {
		x.self.shared.flags[p.count()].Store(uint64(p.flagAfter(p.tick)))
	}
	return engine.Turn{Done: true}
}

func (p *collective) lastTickWithJob() int {
	tasks := p.plan.Tasks()
	if p.raisesFlags() || len(tasks) == 0 {
		return p.plan.Ticks() - 1
	}
	return p.plan.Rounds - 1 + tasks[len(tasks)-1].Lag
}

// awaitTick returns a turn that is Done if the next tick can begin.
func (p *collective) awaitTick() engine.Turn {
	x := p.executor
	if p.tick > p.lastTickWithJob() && p.kernelMayRelease() { // the stream has gone on, so the request must not wait for a peer
		return engine.Turn{Done: true}
	}
	if p.inLockstep() {
		own := p.flagAfter(p.tick)
		if turn := x.awaitHost(p.count(), uint32(own), own.Signature()); !turn.Done {
			return turn
		}
	}
	if p.tick > 0 || !p.plan.UsesStaging || p.mapped {
		return engine.Turn{Done: true}
	}
	return p.mapWindows()
}

// mapWindows finds the windows of all the ranks of the host. It waits for a rank that has yet to make its own.
func (p *collective) mapWindows() engine.Turn {
	x := p.executor
	p.addresses.windows = p.addresses.windows[:0]
	for _, peer := range x.peers {
		window, err := x.windowOf(peer)
		if window == 0 {
			turn := x.failOr(err)
			turn.Awaited = []int{peer.rank}
			return turn
		}
		p.addresses.windows = append(p.addresses.windows, window)
	}
	return engine.Turn{Done: true}
}

// addTasks gives the worker the tasks of the next tick.
func (p *collective) addTasks(factors []float64) {
	x := p.executor
	for i := range p.plan.Tasks() {
		step := &p.plan.Tasks()[i]
		size := p.plan.SizeAt(step, p.tick)
		if size == 0 {
			continue
		}
		x.fillTask(&x.task, p.plan, step, factors, func(place plan.Place) gpu.Pointer {
			return p.addresses.of(p.plan.Plan, place, p.tick-step.Lag)
		})
		x.task.Size, x.task.WithinGPU = uint64(size), p.mapped
		p.ticket = p.worker.Add(&x.task)
	}
	if !p.raisesFlags() {
		return
	}
	if p.tick == 0 && !x.inLockstep.Load() {
		ownWindow := p.addresses.windows[x.config.Topology.Index(x.config.Rank)]
		p.worker.Add(gpu.CopyTask(ownWindow, x.onGPU(unsafe.Pointer(&x.self.shared.zeros)), gpu.CountersSize))
	}
	p.ticket = p.worker.AddFlags(x.flagsIn(p.addresses.windows), uint64(p.flagAfter(p.tick+1)))
}
