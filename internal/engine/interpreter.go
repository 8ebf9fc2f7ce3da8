package engine

import (
	"slices"
	"time"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine/p2p"
	"github.com/tutti-ccl/tutti/internal/memory"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/plan"
	"github.com/tutti-ccl/tutti/internal/progress"
	"github.com/tutti-ccl/tutti/internal/quant"
	"github.com/tutti-ccl/tutti/internal/recorder"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/transport"
	"github.com/tutti-ccl/tutti/internal/wire"
)

// interpreter runs one plan at a time, over the staging buffer and the endpoint. It knows nothing of requests or their
// order. Package plan explains rounds and ticks. A step that must wait returns at once, and a later advance tries it again.
type interpreter struct {
	rank, size int
	host       []int // the ranks that share staging
	cpuSharers []int // the other ranks that prefer this rank's CPU
	staging    transport.Staging
	offers     transport.Offers
	plans      planCache
	endpoint   *p2p.Endpoint
	health     *health
	thread     *progress.Thread
	system     progress.System

	// What it runs. The signature goes with all that the plan sends or publishes, and is set before load.
	signature wire.Signature
	in, out   unsafe.Pointer
	large     bool              // the call's result is too large for the cache
	plan      *plan.Plan        // nil between plans
	unsettled *cachedPlan       // the staged plan, while this rank has offered its buffers and waits for the answers
	mapped    *transport.Mapped // the host's buffers, while a zero-copy plan runs
	tasks     TaskRunner        // nil unless a device runs the plan's tasks

	// How far it has got.
	tick, step int
	seen       int    // how much of a waiting step's list is behind it
	blockedOn  int    // the index in host of the rank that the step waits for, or transport.Anyone
	readAll    bool   // a zero-copy plan has made its last read, and that was valid
	ranTasks   bool   // the device has run the tasks of this tick
	awaited    []int  // the ranks that the device is waiting for
	base       uint64 // the staging buffer's round for round 0 of this plan, or of the next

	// Memory that each plan uses in turn.
	transfers    []p2p.Message // for each round in progress
	scratch      []byte
	registration *memory.Registered // of scratch, so that adapters receive into it and send from it
	factors      factors
	job          reduce.Job
	quantJob     quant.Job
	stores       reduce.StorePolicy // decides by trial whether the staging buffer is written past the cache
}

// factors holds each rank's factor in a ScaledSum, which comes with that rank's call signature. It implements p2p.Owner.
type factors []float64

func (f *factors) Matched(rank int, sent *wire.Signature) { (*f)[rank] = sent.Factor }
func (f *factors) Completed()                             {}

func (it *interpreter) loaded() bool { return it.plan != nil }

// takeBuffers keeps what plans need of an operation. The operation itself may move, if it leaves the fast path.
func (it *interpreter) takeBuffers(out, in unsafe.Pointer, bytes int) {
	it.out, it.in = out, in
	it.large = bytes >= plan.NonTemporalFrom
}

// load starts a plan on those buffers.
func (it *interpreter) load(p *plan.Plan) {
	it.plan = p
	it.tick, it.step = 0, 0
	it.blockedOn = transport.Anyone

	if need := p.Transfers * p.Depth; need > len(it.transfers) {
		it.transfers = make([]p2p.Message, need)
	}
	if need := p.Scratch * p.Depth; need > len(it.scratch) && it.tasks == nil {
		it.registration.Deregister()
		it.scratch = make([]byte, min(max(need, 2*len(it.scratch)), plan.ScratchSize))
		it.registration = memory.Register(it.scratch)
	}
	if it.signature.Op == reduce.ScaledSum {
		it.factors = slices.Grow(it.factors[:0], it.size)[:it.size]
		it.factors[it.rank] = it.signature.Factor
	}
	it.endpoint.Link(p.Peers)
}

func (it *interpreter) unload() {
	it.in, it.out, it.plan, it.tasks = nil, nil, nil, nil
	it.unsettled, it.mapped, it.readAll = nil, nil, false
}

// advance runs steps until one blocks or a tick ends. It reports whether any ran, and whether the plan has ended.
func (it *interpreter) advance() (moved, ended bool) {
	if it.tasks != nil {
		return it.advanceOnDevice()
	}
	if it.unsettled != nil && !it.settle() {
		return false, false
	}
	p := it.plan
	if it.tick == p.Ticks() {
		ended = it.finish()
		return ended, ended
	}
	moved, reached := it.runSteps(len(p.Steps))
	if !reached {
		return moved, false
	}
	if round := it.tick - p.Depth + 1; round >= 0 && !it.retire(round) {
		return moved, false
	}
	it.tick++
	it.step = 0
	if it.mapped != nil && it.tick < p.Ticks() {
		it.offers.CountChunk()
	}
	return true, it.tick == p.Ticks() && it.finish()
}

// finish unloads a plan whose ticks have all passed, or reports false if a peer may still read this rank's buffers.
func (it *interpreter) finish() bool {
	if it.mapped != nil && !it.finishReading() {
		return false
	}
	if it.plan.UsesStaging {
		it.base = it.stagingRound(it.plan.Rounds)
	}
	it.unload()
	return true
}

// runSteps runs this tick's steps up to end. It reports whether any ran, and whether all have.
func (it *interpreter) runSteps(end int) (moved, reached bool) {
	p := it.plan
	for ; it.step < end; it.step++ {
		step := &p.Steps[it.step]
		if round := it.tick - step.Lag; round >= 0 && round < p.Rounds && !it.perform(step, round) {
			return moved, false
		}
		moved = true
	}
	return moved, true
}

// transfersEnded reports whether none of a round's transfers is pending.
func (it *interpreter) transfersEnded(round int) bool {
	for ; it.seen < it.plan.Transfers; it.seen++ {
		if it.transfer(round, it.seen).Pending() {
			return false
		}
	}
	it.seen = 0
	return true
}

// retire gives up a round's slot and scratch space, or reports false if one of its transfers is still pending.
func (it *interpreter) retire(round int) bool {
	if !it.transfersEnded(round) {
		return false
	}
	if it.plan.UsesStaging {
		it.staging.Finish(it.stagingRound(round+1) - 1)
	}
	if it.triesStores() {
		it.stores.Next()
	}
	return true
}

func (it *interpreter) stagingRound(round int) uint64 { return it.plan.StagingRound(it.base, round) }

// inFlight returns which of the rounds in progress a round is. The first rounds need no division.
func (it *interpreter) inFlight(round int) int {
	if round < it.plan.Depth {
		return round
	}
	return round % it.plan.Depth
}

func (it *interpreter) transfer(round, number int) *p2p.Message {
	return &it.transfers[it.inFlight(round)*it.plan.Transfers+number]
}

// perform runs a step, or reports false if it must wait.
func (it *interpreter) perform(step *plan.Step, round int) bool {
	switch step.Action {
	case plan.Copy, plan.Reduce, plan.Pack, plan.Unpack, plan.Clear:
		if size := it.plan.Size(step, round); size > 0 {
			it.compute(step, round, size)
		}
	case plan.Send, plan.Recv:
		if !it.readsAreValid() {
			return false
		}
		if size := it.plan.Size(step, round); size > 0 || round == 0 {
			it.startTransfer(step, round, size)
		}
	case plan.Wait:
		for ; it.seen < len(step.List); it.seen++ {
			if it.transfer(round, step.List[it.seen]).Pending() {
				return false
			}
		}
	case plan.Claim:
		if reader, free := it.staging.Claim(it.stagingRound(round)); !free {
			it.blockedOn = reader
			return false
		}
	case plan.Publish:
		if !it.readsAreValid() {
			return false
		}
		it.staging.Publish(it.stagingRound(round), step.Phase, &it.signature)
	case plan.Await:
		if !it.await(step, round) {
			return false
		}
	}
	it.seen = 0
	it.blockedOn = transport.Anyone
	return !it.health.halted()
}

// await reports whether all the ranks of a step have published, for the same call as this rank's.
func (it *interpreter) await(step *plan.Step, round int) bool {
	for ; it.seen < len(step.List); it.seen++ {
		owner := step.List[it.seen]
		theirs := it.staging.Published(owner, it.stagingRound(round), step.Phase)
		if theirs == nil {
			it.blockedOn = owner
			return false
		}
		if theirs.Record != it.signature.Record {
			it.health.mismatch(it.host[owner], it.signature.Record, theirs.Record)
			return false
		}
		if it.signature.Op == reduce.ScaledSum {
			it.factors.Matched(it.host[owner], theirs)
		}
	}
	return true
}

func (it *interpreter) startTransfer(step *plan.Step, round, size int) {
	m := it.transfer(round, step.Transfer)
	m.Header.Signature = it.signature
	if it.signature.Kind.Pairwise() {
		m.Header.Count = int64(step.Left / it.signature.Type.Size())
	}
	m.NonTemporal = it.large && !it.plan.OnDevice
	m.Owner, m.Mirror = nil, nil
	if it.tasks != nil && size > 0 {
		m.Mirror = it.tasks.Mirror()
	}
	if it.signature.Op == reduce.ScaledSum {
		m.Owner = &it.factors
	}
	if step.Action == plan.Send {
		m.Data = it.bytes(&step.From, round, size)
		it.endpoint.Send(step.Peer, m)
	} else {
		m.Data = it.bytes(&step.To, round, size)
		it.endpoint.Recv(step.Peer, m)
	}
}

// compute runs a step that moves data within this host, and times it if the choice of stores is on trial.
func (it *interpreter) compute(step *plan.Step, round, size int) {
	// Before a step of this size it is worth a system call to have messages on their way while the rank is busy.
	const transmitFrom = 4 << 10
	if size >= transmitFrom && it.endpoint.Busy() {
		it.endpoint.Transmit()
	}
	var nonTemporalStaging, timed bool
	if it.triesStores() {
		nonTemporalStaging, timed = it.stores.Choose()
	}
	var began recorder.Timestamp
	if timed {
		began = recorder.Now()
	}
	switch step.Action {
	case plan.Copy:
		it.copy(step, round, size, nonTemporalStaging)
	case plan.Reduce:
		it.reduce(step, round, size, nonTemporalStaging)
	case plan.Clear:
		clear(it.bytes(&step.To, round, size))
	default:
		it.quantize(step, round, size)
	}
	if timed {
		sort := operation.Mix(uint64(it.signature.Kind)<<8|uint64(step.Action), uint64(size))
		it.stores.Spent(time.Duration(recorder.Now()-began), sort)
	}
}

// triesStores reports whether the plan moves enough through the staging buffer, and only through that, for the kind
// of store to matter. What another CPU is about to read can move twice as fast through the cache as past it, or the reverse.
func (it *interpreter) triesStores() bool {
	return it.plan.UsesStaging && it.plan.Transfers == 0 && !it.plan.ZeroCopy && it.plan.Stride >= reduce.MinPortion
}

// storesNonTemporal reports whether a step writes its To past the cache.
func storesNonTemporal(step *plan.Step, nonTemporalStaging bool) bool {
	return step.NonTemporal || nonTemporalStaging && step.To.Space == plan.Slot
}

func (it *interpreter) copy(step *plan.Step, round, size int, nonTemporalStaging bool) {
	to, from := it.address(&step.To, round), it.address(&step.From, round)
	switch {
	case step.AlsoTo.Space != plan.Nowhere:
		it.job.CopyTwice(to, it.address(&step.AlsoTo, round), from, size, nonTemporalStaging)
	case from != to:
		reduce.Copy(to, from, size, storesNonTemporal(step, nonTemporalStaging))
	}
}

func (it *interpreter) reduce(step *plan.Step, round, size int, nonTemporalStaging bool) {
	job := &it.job
	job.Op, job.Type = it.signature.Op, it.signature.Type
	job.Out, job.Size = it.address(&step.To, round), size
	job.NonTemporal = storesNonTemporal(step, nonTemporalStaging)
	job.SecondNonTemporal = nonTemporalStaging
	// A copy that does not fetch its lines is faster than a kernel's stores, if the first output stays in the cache to be read.
	copies := step.AlsoTo.Space != plan.Nowhere && !job.NonTemporal && !reduce.CopyFetchesLines(size)
	if step.AlsoTo.Space != plan.Nowhere && !copies {
		job.SecondOut = it.address(&step.AlsoTo, round)
	}
	for i := range step.Inputs {
		input := &step.Inputs[i]
		job.Inputs = append(job.Inputs, it.address(&input.Place, round))
		if job.Op.Weighted() {
			job.Weights = append(job.Weights, it.weight(input))
		}
	}
	job.Run()
	if copies {
		reduce.Copy(it.address(&step.AlsoTo, round), job.Out, size, nonTemporalStaging)
	}
	job.Reset()
}

// weight makes an average of averages count each by its number of ranks, and applies each factor of a ScaledSum once.
func (it *interpreter) weight(input *plan.Input) float64 {
	switch {
	case it.signature.Op == reduce.Avg:
		return float64(input.Ranks)
	case input.Origin == plan.Partial:
		return 1
	}
	return it.factors[input.Origin]
}

// bytes returns the memory that size bytes of elements take at a place. A place with no bytes need not have an address.
func (it *interpreter) bytes(place *plan.Place, round, size int) []byte {
	if size == 0 {
		return nil
	}
	return unsafe.Slice((*byte)(it.address(place, round)), it.plan.Span(place, size))
}

func (it *interpreter) address(place *plan.Place, round int) unsafe.Pointer {
	switch place.Space {
	case plan.Src:
		return unsafe.Add(it.in, place.Offset+round*it.plan.Stride)
	case plan.Dst:
		return unsafe.Add(it.out, place.Offset+round*it.plan.Stride)
	case plan.Scratch:
		offset := it.inFlight(round)*it.plan.Scratch + place.Offset
		if it.tasks != nil {
			return unsafe.Add(it.tasks.Ring(), offset)
		}
		return unsafe.Pointer(&it.scratch[offset])
	case plan.MappedSrc:
		return unsafe.Add(it.mapped.Ranks[place.Owner].Src, place.Offset+round*it.plan.Stride)
	case plan.MappedDst:
		return unsafe.Add(it.mapped.Ranks[place.Owner].Dst, place.Offset+round*it.plan.Stride)
	case plan.Slot:
		return unsafe.Add(it.staging.Slot(place.Owner, it.stagingRound(round)), place.Offset)
	default:
		return unsafe.Add(it.staging.Inline(place.Owner, it.stagingRound(round), place.Phase), place.Offset)
	}
}
