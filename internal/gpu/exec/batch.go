package exec

import (
	"cmp"
	"context"
	"sync/atomic"
	"unsafe"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
)

// batch is the operations of one call that share a command list.
//
// The caller's goroutine builds a batch. Once the engine has the request, the fields that are not atomic
// belong to the progress thread.
type batch struct {
	executor *Executor
	list     *gpu.CommandList
	mode     submitMode
	err      atomic.Pointer[error] // the first error of the driver
	refs     atomic.Int32          // one for the engine, and one for a caller that is still submitting

	// exposed counts the unfinished operations whose buffers a kernel may touch because ranks have exchanged descriptors.
	exposed int

	receives directReceives
}

// A command list has these phases, in this order, and ends with a wait for each send to complete.
// So nothing that a peer needs from this rank is queued behind a message that has yet to be matched.
type phase int

const (
	sendPhase       phase = iota // makes the data of the sends available
	collectivePhase              // runs the collectives, in the caller's order
	directRecvPhase
	stagedRecvPhase // comes last, since no peer waits for its copies
	phases
)

// startEvent is the event value of a list's first command, at which the stream has reached the batch.
const startEvent = 1

// newBatch builds a batch, and gives each operation its program. It returns nil if there are no operations.
// If it fails, the operations get programs that fail with its error.
func (x *Executor) newBatch(ctx context.Context, stream gpu.Stream, mode submitMode, ops []deviceOp) (*batch, error) {
	if len(ops) == 0 {
		return nil, nil
	}
	b := &batch{executor: x, mode: mode}
	if err := b.begin(ctx, stream, ops); err != nil {
		for _, op := range ops {
			op.Program = failedProgram{cause: x.gpuFailure(err)}
		}
		return nil, err
	}
	b.refs.Store(1)
	if mode == streamOrdered {
		b.refs.Add(1)
	}
	return b, nil
}

// begin acquires what the batch needs, and builds its command list.
func (b *batch) begin(ctx context.Context, stream gpu.Stream, ops []deviceOp) (err error) {
	x := b.executor
	if err = x.mode.acquire(ctx, b.mode); err != nil {
		return err
	}
	slot := gpu.SharedStreamSlot
	if b.mode == streamOrdered {
		x.device.BeginPeerWait() // from here on, not even Close unregisters the abort flag
		slot, err = x.device.AcquireSlot(func() error { return cmp.Or(ctx.Err(), x.checkUsable()) })
	} else {
		err = x.checkUsable()
	}
	if err == nil && x.peerAccess {
		err = x.registerAbortFlag()
		if err != nil {
			x.device.ReleaseSlot(slot)
		}
	}
	if err == nil {
		err = b.build(stream, slot, ops)
	}
	if err != nil {
		x.mode.release()
		b.endPeerWait()
	}
	return err
}

func (b *batch) endPeerWait() {
	if b.mode == streamOrdered {
		b.executor.device.EndPeerWait()
	}
}

func (b *batch) build(stream gpu.Stream, slot gpu.Slot, ops []deviceOp) (err error) {
	x := b.executor
	jobWords := 0
	for _, op := range ops {
		jobWords += x.jobWords(op.Op)
		if op.factorAt != 0 {
			jobWords += factorWords
		}
	}
	if b.list, err = x.device.NewCommandList(stream, slot, 1+len(ops), jobWords); err != nil {
		return err
	}
	x.device.ScheduleCleanup() // a program never asks the driver, so only a cleanup pass would notice that the GPU has broken
	b.receives.signal = b.list.NewSignal()
	b.list.Record() // startEvent
	if err := b.addAll(ops); err != nil {
		b.list.Retire()
		return err
	}
	b.list.Record()
	return nil
}

// addAll adds the commands of all operations, phase by phase.
func (b *batch) addAll(ops []deviceOp) (err error) {
	var sendSignals []gpu.Signal
	for phase := range phases {
		for i := range ops {
			op := &ops[i]
			if b.executor.phaseOf(op.Op) != phase {
				continue
			}
			signal := b.list.NewSignal()
			if op.Program, err = b.add(op, signal); err != nil {
				return err
			}
			if phase == sendPhase {
				sendSignals = append(sendSignals, signal)
			}
		}
		if phase == directRecvPhase {
			b.addRecvKernels()
		}
	}
	for _, signal := range sendSignals {
		b.list.WaitFor(signal, gpu.Released)
	}
	return nil
}

func (x *Executor) phaseOf(op *engine.Op) phase {
	switch {
	case op.Kind == operation.Send:
		return sendPhase
	case op.Kind != operation.Recv:
		return collectivePhase
	case x.directPeer(op.Peer) != nil:
		return directRecvPhase
	}
	return stagedRecvPhase
}

// add chooses an operation's path, adds its commands, and returns its program. The signal is the operation's own.
func (b *batch) add(op *deviceOp, signal gpu.Signal) (engine.Program, error) {
	x := b.executor
	switch {
	case op.Kind == operation.Send && x.directPeer(op.Peer) != nil:
		return b.addSend(op, signal)
	case op.Kind == operation.Recv && x.directPeer(op.Peer) != nil:
		return b.addRecv(op), nil
	case hasDirectPath(op.Kind) && x.launchers != nil:
		return b.addCollective(op, signal)
	}
	return b.addStaged(op, signal)
}

// factorWords is the pinned memory into which a factor is copied. It is the least that NewJob gives out.
const factorWords = gpu.JobHeaderWords

// addFactor returns a function that yields the factor of an operation's ScaledSum. If the factor is in device memory,
// addFactor adds a copy to the host, and the function may be called once the stream has reached the next event value.
func (b *batch) addFactor(located *deviceOp) func() float64 {
	op := located.Op
	if located.factorAt == 0 {
		return func() float64 { return op.Factor }
	}
	at, words := b.list.NewJob(factorWords)
	b.list.Copy(at, located.factorAt, op.Type.Size())
	return func() float64 {
		op.Factor = reduce.Value(unsafe.Pointer(&words[0]), op.Type)
		return op.Factor
	}
}

// fail records the batch's first error. It ignores nil.
func (b *batch) fail(err error) {
	if err != nil {
		b.err.CompareAndSwap(nil, &err)
	}
}

func (b *batch) failed() bool { return b.err.Load() != nil }

// advance submits the commands of a host-driven batch that have become ready.
func (b *batch) advance() {
	if b.mode == hostDriven && !b.failed() {
		b.fail(b.list.SubmitReady())
	}
}

// poll advances the batch, and reports whether its stream has reached an event value.
func (b *batch) poll(event uint32) bool {
	b.advance()
	return b.list.Reached(event)
}

// waitOrFail returns the turn of a program that cannot go on: it is to be asked again, unless the batch or the GPU has failed.
func (b *batch) waitOrFail() engine.Turn {
	b.fail(b.executor.device.Err())
	if err := b.err.Load(); err != nil {
		return engine.Turn{Failure: b.executor.gpuFailure(*err)}
	}
	return engine.Turn{}
}

// end is called just before the batch's request ends. It takes the buffers back from all kernels.
// It releases the stream, unless that is a caller's and the operations have failed.
func (b *batch) end(succeeded bool) {
	x := b.executor
	defer x.mode.release()
	if !succeeded && b.exposed > 0 {
		x.abortKernels()
	}
	if !succeeded && b.mode == streamOrdered {
		x.hold(b.releaseStream)
		return
	}
	b.releaseStream()
}

func (b *batch) releaseStream() {
	b.list.ReleaseAll()
	if b.mode == hostDriven {
		_ = b.list.Synchronize() // a broken GPU writes nothing more, so the buffers are free either way
	}
	b.unref()
}

func (b *batch) unref() {
	if b.refs.Add(-1) == 0 {
		b.endPeerWait()
		b.list.Retire()
	}
}

// unpaced completes engine.Program for the programs whose parts do not wait for the device.
type unpaced struct{}

func (unpaced) Ready(int) bool { return true }
func (unpaced) Produced(int)   {}

// failedProgram is the program of an operation whose batch could not be built.
type failedProgram struct {
	unpaced
	cause *failure.Notice
}

func (p failedProgram) Next() engine.Turn { return engine.Turn{Failure: p.cause} }
