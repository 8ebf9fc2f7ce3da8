package exec

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
)

// batch is the operations of one call. They begin when their stream reaches the batch, and all make progress together.
//
// The caller's goroutine builds a batch. Once the engine has its request, or a graph has captured it, the fields
// that are not atomic belong to the progress thread.
type batch struct {
	executor *Executor
	ops      []deviceOp
	mode     submitMode
	worker   *gpu.Worker  // nil if the batch takes the fast path
	queue    gpu.Queue    // the one that has the worker, if that is on a caller's stream
	refs     atomic.Int32 // one for the engine, and one for a caller that is still submitting

	hostCollectives uint32 // how many had been submitted before the batch
	// exposed counts the unfinished operations whose buffers another rank's kernel may touch.
	exposed int
	// working counts the operations that may still give the worker a task.
	working int

	onEnd    func(succeeded bool) // calls end
	watchers []watcher            // the programs on the fast path
}

// spareBatches holds batches that have ended on the fast path, where allocating one would show in the time of a call.
var spareBatches sync.Pool

func init() {
	spareBatches.New = func() any {
		b := new(batch)
		b.onEnd = b.end
		return b
	}
}

// demand is what an operation takes of its rank and of its batch's worker.
type demand struct {
	needs
	jobs             int  // how many it is expected to post
	blocks           int  // the thread blocks that it can use
	usesPeersBuffers bool // so its kernels must check the abort flag
}

// maxLaunches keeps a call from filling its stream's queue, which takes about a thousand commands.
const maxLaunches = 128

// build prepares the operations for the general path, and makes their worker. The worker takes over the slot.
func (b *batch) build(stream gpu.Stream, slot gpu.Slot) (err error) {
	x := b.executor
	config := gpu.WorkerConfig{Stream: stream, Slot: slot, Blocks: 1, HostDriven: b.mode == hostDriven}
	config.TaskWords = gpu.TaskWords(x.size(), len(x.peers)+1)
	usesPeersBuffers := false
	for i := 0; i < len(b.ops) && err == nil; i++ {
		op := &b.ops[i]
		d := x.prepare(op)
		err = x.allocate(d.needs)
		op.hasJobs = d.jobs > 0
		config.Blocks = max(config.Blocks, d.blocks)
		config.Stages = x.addLaunches(config.Stages, x.kernelFor(&op.Shape), d.jobs)
		usesPeersBuffers = usesPeersBuffers || d.usesPeersBuffers
		if op.factorAt != 0 {
			config.Reads++
		}
	}
	if err == nil && x.paths.peerAccess {
		err = x.registerSharedState()
	}
	if err != nil {
		x.device.ReleaseSlot(slot)
		return err
	}
	if usesPeersBuffers {
		config.AbortFlag, config.Running = x.onGPU(unsafe.Pointer(&x.self.shared.abort)), &x.self.shared.running
	}
	if b.worker, err = x.device.NewWorker(config); err != nil {
		return err
	}
	for i := range b.ops {
		if op := &b.ops[i]; op.factorAt != 0 {
			op.factor = b.worker.ReadFirst(op.factorAt, op.Type.Size())
		}
	}
	return nil
}

func (x *Executor) prepare(op *deviceOp) demand {
	switch {
	case !op.Kind.PointToPoint():
		return x.prepareCollective(op)
	case op.Direct:
		return x.prepareMessage(op)
	}
	return x.prepareStaged(op)
}

// addLaunches gives a worker's stages the launches for some jobs of one kernel. Any task kernel can copy.
func (x *Executor) addLaunches(stages []gpu.Stage, kernel gpu.Kernel, jobs int) []gpu.Stage {
	if jobs == 0 {
		return stages
	}
	isCopy := func(k gpu.Kernel) bool { return k.Family == gpu.CopyFamily }
	if n := len(stages); n == 0 || !isCopy(kernel) && !isCopy(stages[n-1].Kernel) && kernel != stages[n-1].Kernel {
		stages = append(stages, gpu.Stage{Kernel: kernel})
	}
	last := &stages[len(stages)-1]
	if !isCopy(kernel) {
		last.Kernel = kernel
	}
	last.Launches = min(last.Launches+jobs, maxLaunches)
	if !x.paths.sharesGPU && x.size() > 1 {
		last.Launches = 1
	}
	return stages
}

// attach gives each operation of a request a new program. They are the batch's operations, in the same order.
func (b *batch) attach(request *engine.Request) {
	b.hostCollectives = b.executor.hostCollectives.Load()
	b.watchers, b.working = b.watchers[:0], 0
	i := 0
	for op := range request.Ops {
		if b.ops[i].hasJobs {
			b.working++
		}
		op.Program = b.newProgram(&b.ops[i], op)
		i++
	}
}

func (b *batch) newProgram(op *deviceOp, inEngine *engine.Op) engine.Program {
	switch {
	case b.worker == nil:
		b.watchers = append(b.watchers, watcher{executor: b.executor, ticks: uint32(op.plan.Ticks()), arrived: b.mode == replayed})
		return &b.watchers[len(b.watchers)-1]
	case !op.Kind.PointToPoint():
		return &collective{batch: b, op: op, engine: inEngine}
	case op.Kind == operation.Send && op.Direct:
		return &localSend{message: b.newMessage(op)}
	case op.Direct:
		return &localRecv{message: b.newMessage(op)}
	case op.Kind == operation.Send:
		return &stagedSend{message: b.newMessage(op)}
	}
	return &stagedRecv{message: b.newMessage(op)}
}

func (b *batch) hasCollective() bool {
	for i := range b.ops {
		if !b.ops[i].Kind.PointToPoint() {
			return true
		}
	}
	return false
}

// arrived reports whether the stream has reached the batch.
func (b *batch) arrived() bool { return b.mode == replayed || b.worker.Arrived() }

// hasTurn reports whether a collective of the batch may begin. Replays that ran before it must be followed first.
func (b *batch) hasTurn() bool { return b.arrived() && !b.executor.replayIsNext() }

// noMoreTasks says that an operation has given the worker its last task. An operation need not call it.
func (b *batch) noMoreTasks(op *deviceOp) {
	if op.hasJobs {
		b.working--
	}
	if b.working == 0 {
		b.worker.Finish()
	}
}

// awaitTicket returns a turn that is Done if some tasks are done, and the abort flag has not cancelled them.
func (b *batch) awaitTicket(ticket gpu.Ticket) engine.Turn {
	x := b.executor
	done, err := b.worker.Done(ticket)
	switch {
	case err != nil:
		return x.failOr(err)
	case !done:
		return x.wait()
	case x.abortFlagSet():
		return x.abortedTurn()
	}
	return engine.Turn{Done: true}
}

// failOutsideTurn fails the communicator for the turn's failure, if it has one. A pipeline or a mirror has no turn to return.
func (b *batch) failOutsideTurn(turn engine.Turn) {
	if config := &b.executor.config; turn.Failure != nil && !turn.Symptom && config.Failure() == nil {
		config.Fail(turn.Failure)
	}
}

// stop is called when the batch's request is about to fail. It takes the buffers back from the kernels of other ranks,
// and ends this rank's own.
func (b *batch) stop() {
	x := b.executor
	x.raiseState(gpu.Failed)
	if b.exposed > 0 {
		x.abortKernels()
	}
	if b.worker != nil {
		b.worker.Stop()
	}
}

// raiseState tells the kernels of the fast path of a failure, or that their streams are released.
func (x *Executor) raiseState(to gpu.State) {
	if x.paths.lockstep {
		x.self.shared.control.Raise(to)
	}
}

// end is called just before the request of a batch that is not captured ends.
// It releases the stream, unless that is a caller's and the operations have failed.
func (b *batch) end(succeeded bool) {
	x := b.executor
	defer x.mode.release()
	switch {
	case succeeded:
		b.releaseStream()
	case b.mode == hostDriven:
		b.stop()
		b.releaseStream()
	default:
		b.stop()
		x.hold(operationHeld, func() {
			x.raiseState(gpu.Released)
			b.releaseStream()
		})
	}
}

func (b *batch) releaseStream() {
	if b.worker != nil {
		b.worker.Release()
	}
	b.unref()
}

func (b *batch) unref() {
	if b.refs.Add(-1) > 0 {
		return
	}
	if b.mode == streamOrdered {
		b.leaveBacklog()
		b.executor.device.EndPeerWait()
	}
	if b.worker != nil {
		b.worker.Retire()
		return
	}
	clear(b.ops)
	clear(b.watchers)
	b.executor, b.ops = nil, b.ops[:0]
	spareBatches.Put(b)
}

// failedProgram is the program of an operation whose batch could not be built.
type failedProgram struct{ cause *failure.Notice }

func (p failedProgram) Next() engine.Turn { return engine.Turn{Failure: p.cause} }
