package exec

import (
	"context"
	"errors"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/gpu"
)

// Prepare gives a request's operations host-driven programs, which run as soon as the caller hands the request to the engine.
// It returns an error only for a bad argument. Any other error fails the operations when they run.
func (x *Executor) Prepare(ctx context.Context, request *engine.Request, buffers []Buffers) error {
	b, err := x.newBatch(hostDriven, request, buffers, false)
	if err != nil {
		return err
	}
	if err := x.mode.acquire(ctx, hostDriven); err != nil {
		x.failWhenRun(request, err)
		return nil
	}
	if err = x.checkUsable(); err == nil {
		err = b.build(x.device.SharedStream(), gpu.SharedStreamSlot)
	}
	if err != nil {
		x.mode.release()
		x.failWhenRun(request, err)
		return nil
	}
	b.refs.Store(1)
	b.govern(request)
	return nil
}

// govern makes a request that of a batch which is not captured.
func (b *batch) govern(request *engine.Request) {
	b.attach(request)
	request.OnEnd = b.onEnd
	b.executor.device.ScheduleCleanup() // a program never asks the driver, so only a cleanup pass would notice that the GPU has broken
}

func (x *Executor) failWhenRun(request *engine.Request, err error) {
	for op := range request.Ops {
		op.Program = failedProgram{x.gpuFailure(err)}
	}
}

// Enqueue gives a request's operations their programs, and queues their commands on a caller's stream. It returns an
// error only for a bad argument. Otherwise it calls start, which must hand the request to the engine, unless the
// stream is being captured and the operations have become part of its graph.
//
// If the operations cannot be queued, as for lack of memory, the communicator fails and the request has ended on return.
func (x *Executor) Enqueue(
	ctx context.Context, q *gpu.Queueing, request *engine.Request, buffers []Buffers, start func(),
) (captured bool, err error) {
	capture, err := x.inspect(q)
	if err != nil {
		return false, err
	}
	b, err := x.newBatch(streamOrdered, request, buffers, q.Located)
	if err != nil {
		return false, err
	}
	for i, at := range q.Factors {
		b.ops[i].factorAt = at
	}
	started := false
	if capture != 0 {
		err = x.capture(ctx, b.ops, q, capture)
	} else {
		started, err = x.queue(ctx, b, q, request, start)
	}
	if err == nil {
		return capture != 0, nil
	}
	if !started {
		x.failWhenRun(request, err)
		start()
	}
	if ctx.Err() == nil && x.config.Failure() == nil && !x.isClosed() {
		x.config.Fail(x.gpuFailure(err))
	}
	<-request.Done()
	if !q.Reports && capture == 0 {
		x.holdUnqueued(append([]gpu.Stream{q.Stream}, q.Others...))
	}
	return false, nil
}

// inspect checks a call's streams, and returns the capture that they are in.
func (x *Executor) inspect(q *gpu.Queueing) (gpu.Capture, error) {
	capture, err := x.device.Inspect(q.Stream)
	for i := 0; i < len(q.Others) && err == nil; i++ {
		var other gpu.Capture
		if other, err = x.device.Inspect(q.Others[i]); err == nil && other != capture {
			return 0, errors.New("the streams of one group must all be captured in one graph, or none of them")
		}
	}
	if x.isCallersFault(err) {
		return 0, err
	}
	return capture, nil
}

// queue starts a batch's request, and queues its commands. It reports whether it got as far as the start.
func (x *Executor) queue(ctx context.Context, b *batch, q *gpu.Queueing, request *engine.Request, start func()) (started bool, err error) {
	if err := x.mode.acquire(ctx, streamOrdered); err != nil {
		return false, err
	}
	x.device.BeginPeerWait() // from here on, not even Close frees what the kernels use
	queue := gpu.QueueOf(q.Stream)
	err = x.awaitRoom(ctx, queue, len(b.ops))
	if err == nil && !x.takesFastPath(b.ops) {
		var slot gpu.Slot
		if slot, err = x.acquireSlot(ctx); err == nil {
			err = b.build(q.Stream, slot)
		}
	}
	if err != nil {
		x.mode.release()
		x.device.EndPeerWait()
		return false, err
	}
	b.joinBacklog(queue)
	b.refs.Store(2)
	defer b.unref()
	x.submitMu.Lock()
	defer x.submitMu.Unlock()
	x.Report()
	b.govern(request)
	start() // before the submit, because a full stream takes more commands only as the engine moves the operations on
	return true, x.betweenOthers(q, func() error { return b.submit(q.Stream, gpu.Placement{}) })
}

// submit queues a batch's commands. A captured batch on the fast path has one collective, whose number is AnnounceAs.
// The caller holds submitMu.
func (b *batch) submit(stream gpu.Stream, p gpu.Placement) (err error) {
	x := b.executor
	p.InOrder = b.hasCollective()
	if p.Sequence, err = x.ownSequence(); err != nil {
		return err
	}
	if b.worker != nil {
		return b.worker.Submit(p)
	}
	for i := 0; i < len(b.ops) && err == nil; i++ {
		err = x.launchInLockstep(b.ops[i].plan, &b.ops[i].Checked, stream, p.Capture, p.AnnounceAs)
	}
	return err
}

// ownSequence returns the executor's sequence, which it makes on first use. The caller holds submitMu.
func (x *Executor) ownSequence() (*gpu.Sequence, error) {
	if x.sequence.Load() == nil {
		made, err := x.device.NewSequence()
		if err != nil {
			return nil, err
		}
		x.sequence.Store(made)
	}
	return x.sequence.Load(), nil
}

// betweenOthers has what submit queues run after the earlier work of a call's other streams, and before their later work.
func (x *Executor) betweenOthers(q *gpu.Queueing, submit func() error) error {
	for _, other := range q.Others {
		if err := x.device.Order(other, q.Stream); err != nil {
			return err
		}
	}
	if err := submit(); err != nil {
		return err
	}
	for _, other := range q.Others {
		if err := x.device.Order(q.Stream, other); err != nil {
			return err
		}
	}
	return nil
}
