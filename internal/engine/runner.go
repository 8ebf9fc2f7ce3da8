package engine

import (
	"slices"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// runner is the collective in progress. There is one at a time, in the order issued.
type runner struct {
	op    *pendingOp
	plan  *plan.Plan // nil between the parts of a program
	stamp wire.Signature

	tick, step int
	seen       int // how much of a waiting step's list is behind it
	blockedOn  int // the rank of this host that it waits for, or transport.Anyone

	base      uint64     // the board's round for round 0
	transfers []transfer // for each round in progress
	scratch   []byte
	factors   []float64 // of a ScaledSum, by rank
	job       reduce.Job
	stores    reduce.Stores // for the board, whose portions are rounds
}

// advance runs steps until one blocks or a tick ends, and reports whether any ran.
func (e *Engine) advance() (moved bool) {
	r := &e.running
	if e.halted() || r.op == nil && e.queue.head == nil {
		return false
	}
	if r.op == nil {
		e.begin(e.queue.pop())
		moved = true
	}
	if r.op.Program != nil {
		if r.plan == nil {
			return e.nextPart() || moved
		}
		if r.step == 0 && !r.op.Program.Ready((r.tick+1)*r.plan.Stride) {
			return moved
		}
	}
	p := r.plan
	for ; r.step < len(p.Steps); r.step++ {
		step := &p.Steps[r.step]
		if round := r.tick - step.Lag; round >= 0 && round < p.Rounds && !e.perform(step, round) {
			return moved
		}
		moved = true
	}
	if round := r.tick - p.Depth + 1; round >= 0 && !e.retireRound(round) {
		return moved
	}
	if r.tick, r.step = r.tick+1, 0; r.tick == p.Rounds+p.Depth-1 {
		e.end()
	}
	return true
}

func (e *Engine) begin(op *pendingOp) {
	op.began = e.journal.Begin(op.Bytes)
	if r := &e.running; op.Program != nil {
		r.op, r.plan, r.blockedOn = op, nil, transport.Anyone
		return
	}
	cached := e.plans.get(&op.Shape, e.World)
	e.enter(&cached.shape.Call, cached.fingerprint, op.Factor)
	e.load(op, cached.Plan)
}

// enter gives a collective its place in the ledger, and its stamp.
func (e *Engine) enter(made *operation.Call, fingerprint uint64, factor float64) {
	stamp := &e.running.stamp
	stamp.Call, stamp.Factor = *made, factor
	e.History.Append(&stamp.Record, fingerprint)
}

func (e *Engine) load(op *pendingOp, p *plan.Plan) {
	r := &e.running
	r.op, r.plan, r.tick, r.blockedOn = op, p, 0, transport.Anyone
	op.seq = r.stamp.Seq

	if need := p.Transfers * p.Depth; need > len(r.transfers) {
		r.transfers = make([]transfer, need)
	}
	if need := p.Scratch * p.Depth; need > len(r.scratch) {
		r.scratch = make([]byte, min(max(need, 2*len(r.scratch)), plan.ScratchSize))
	}
	if r.stamp.Op == reduce.ScaledSum {
		r.factors = slices.Grow(r.factors[:0], e.Size)[:e.Size]
		r.factors[e.Rank] = op.Factor
	}
	for _, rank := range p.Peers {
		e.need(e.peer(rank))
	}
	e.connect()
}

func (e *Engine) end() {
	r := &e.running
	if r.plan.UsesStaging {
		r.base = r.onBoard(r.plan.Rounds)
	}
	op := r.op
	if r.plan = nil; !op.inPart {
		r.op = nil
	}
	e.finish(op)
}

func (e *Engine) retireRound(round int) bool {
	r := &e.running
	for ; r.seen < r.plan.Transfers; r.seen++ {
		if r.transfer(round, r.seen).pending {
			return false
		}
	}
	if r.seen = 0; r.plan.UsesStaging {
		if e.Staging.Finish(r.onBoard(round+1) - 1); r.bulky() {
			r.stores.Next()
		}
	}
	if r.op.Program != nil {
		r.op.Program.Produced((round + 1) * r.plan.Stride)
	}
	return true
}

func (r *runner) onBoard(round int) uint64 { return r.plan.StagingRound(r.base, round) }

// ring returns which of the rounds in progress a round is.
func (r *runner) ring(round int) int {
	if round < r.plan.Depth {
		return round
	}
	return round % r.plan.Depth
}

func (r *runner) transfer(round, number int) *transfer {
	return &r.transfers[r.ring(round)*r.plan.Transfers+number]
}

// perform runs a step, or reports false if it must wait.
func (e *Engine) perform(step *plan.Step, round int) bool {
	r := &e.running
	switch step.Action {
	case plan.Copy, plan.Reduce:
		if size := r.plan.Size(step, round); size > 0 {
			e.compute(step, round, size)
		}
	case plan.Send, plan.Recv:
		if size := r.plan.Size(step, round); size > 0 || round == 0 {
			e.startTransfer(step, round, size)
		}
	case plan.Wait:
		for ; r.seen < len(step.List); r.seen++ {
			if r.transfer(round, step.List[r.seen]).pending {
				return false
			}
		}
	case plan.Claim:
		if reader, free := e.Staging.Claim(r.onBoard(round)); !free {
			r.blockedOn = reader
			return false
		}
	case plan.Publish:
		e.Staging.Publish(r.onBoard(round), step.Phase, &r.stamp)
	case plan.Await:
		if !e.await(step, round) {
			return false
		}
	}
	r.seen, r.blockedOn = 0, transport.Anyone
	return !e.halted()
}

func (e *Engine) await(step *plan.Step, round int) bool {
	r := &e.running
	for ; r.seen < len(step.List); r.seen++ {
		owner := step.List[r.seen]
		stamp := e.Staging.Published(owner, r.onBoard(round), step.Phase)
		if stamp == nil {
			r.blockedOn = owner
			return false
		}
		if stamp.Record != r.stamp.Record {
			e.mismatch(e.Host[owner], r.stamp.Record, stamp.Record)
			return false
		}
		r.noteFactor(e.Host[owner], stamp)
	}
	return true
}

// noteFactor is called for every stamp that matched the running collective.
func (r *runner) noteFactor(rank int, stamp *wire.Signature) {
	if r.stamp.Op == reduce.ScaledSum {
		r.factors[rank] = stamp.Factor
	}
}

func (e *Engine) startTransfer(step *plan.Step, round, size int) {
	r := &e.running
	t := r.transfer(round, step.Transfer)
	t.header.Signature = r.stamp
	if r.stamp.Kind.Pairwise() {
		t.header.Count = int64(step.Left / r.stamp.Type.Size())
	}
	place, start := &step.To, e.startRecv
	if step.Action == plan.Send {
		place, start = &step.From, e.startSend
	}
	if size > 0 {
		t.data = unsafe.Slice((*byte)(e.address(place, round)), size)
	}
	start(e.peer(step.Peer), t)
}

func (e *Engine) compute(step *plan.Step, round, size int) {
	// Messages should be on their way while this rank is busy.
	const worthSending = 4 << 10
	if size >= worthSending && len(e.busy) > 0 {
		e.transmitAll()
	}
	var past, timed bool
	r := &e.running
	if r.bulky() {
		past, timed = r.stores.Choose()
	}
	if !timed {
		e.combine(step, round, size, past)
		return
	}
	began := recorder.Now()
	e.combine(step, round, size, past)
	r.stores.Spent(time.Duration(recorder.Now()-began), operation.Mix(uint64(r.stamp.Kind)<<8|uint64(step.Action), uint64(size)))
}

// bulky reports whether the plan moves enough through the board, and only through that, for the way of its stores to matter.
func (r *runner) bulky() bool {
	return r.plan.UsesStaging && r.plan.Transfers == 0 && r.plan.Stride >= reduce.MinPortion
}

// combine runs a step that copies or reduces. Past says to write the board past the cache.
func (e *Engine) combine(step *plan.Step, round, size int, past bool) {
	to, stream := e.address(&step.To, round), step.NonTemporal || past && step.To.Space == plan.Slot
	if step.Action == plan.Copy {
		switch from := e.address(&step.From, round); {
		case step.AlsoTo.Space != plan.Nowhere:
			e.running.job.CopyTwice(to, e.address(&step.AlsoTo, round), from, size, past)
		case from != to:
			reduce.Copy(to, from, size, stream)
		}
		return
	}
	r := &e.running
	job := &r.job
	job.Op, job.Type, job.Size, job.NonTemporal, job.SecondNonTemporal = r.stamp.Op, r.stamp.Type, size, stream, past
	job.Out = to
	if step.AlsoTo.Space != plan.Nowhere {
		job.SecondOut = e.address(&step.AlsoTo, round)
	}
	for i := range step.Inputs {
		input := &step.Inputs[i]
		if job.Inputs = append(job.Inputs, e.address(&input.Place, round)); job.Op.Weighted() {
			job.Weights = append(job.Weights, r.weight(input))
		}
	}
	job.Run()
	job.Reset()
}

// weight makes an average of averages count each by its ranks, and applies each factor once.
func (r *runner) weight(input *plan.Input) float64 {
	switch {
	case r.stamp.Op == reduce.Avg:
		return float64(input.Ranks)
	case input.Origin == plan.Partial:
		return 1
	}
	return r.factors[input.Origin]
}

func (e *Engine) address(place *plan.Place, round int) unsafe.Pointer {
	r := &e.running
	switch place.Space {
	case plan.Src:
		return unsafe.Add(r.op.In, place.Offset+round*r.plan.Stride)
	case plan.Dst:
		return unsafe.Add(r.op.Out, place.Offset+round*r.plan.Stride)
	case plan.Scratch:
		return unsafe.Pointer(&r.scratch[r.ring(round)*r.plan.Scratch+place.Offset])
	case plan.Slot:
		return unsafe.Add(e.Staging.Slot(place.Owner, r.onBoard(round)), place.Offset)
	default:
		return unsafe.Add(e.Staging.Inline(place.Owner, r.onBoard(round), place.Phase), place.Offset)
	}
}
