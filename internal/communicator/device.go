package communicator

import (
	"context"
	"errors"
	"slices"

	"github.com/tutti-ccl/tutti/internal/engine"
	"github.com/tutti-ccl/tutti/internal/failure"
	"github.com/tutti-ccl/tutti/internal/gpu"
	"github.com/tutti-ccl/tutti/internal/gpu/exec"
	"github.com/tutti-ccl/tutti/internal/operation"
	"github.com/tutti-ccl/tutti/internal/reduce"
	"github.com/tutti-ccl/tutti/internal/transport/shm"
)

// startDevice readies a new communicator for device memory. If two ranks with GPUs share a host, each tests whether it
// can use the others' memory, and all ranks agree on the outcome. That AllReduce is the communicator's first collective.
func (c *Communicator) startDevice(ctx context.Context) error {
	canMap := []uint8{1}
	if c.settings.Device != nil {
		c.gpu = exec.New(c.settings.Device.(*gpu.Device), c.executorConfig())
		if err := c.gpu.ProbePeerAccess(); err != nil {
			c.settings.Log.Warn("tutti: device memory will be staged through the host", "rank", c.rank, "reason", err)
			canMap[0] = 0
		}
	}
	if !slices.ContainsFunc(c.topology.Hosts, c.hasGPUPeers) {
		return nil
	}
	if _, err := c.Submit(ctx, allReduceBytes(canMap, reduce.Min), SubmitOptions{Wait: UntilDone}); err != nil {
		return err
	}
	if canMap[0] == 1 && c.gpu != nil {
		c.gpu.EnablePeerAccess()
	}
	return nil
}

// The shared state of a rank's GPU fits in its part of the segment.
const _ = shm.GPUStateSize - exec.SharedStateSize

func (c *Communicator) executorConfig() exec.Config {
	config := exec.Config{
		Rank:          c.rank,
		Topology:      c.topology,
		Peers:         c.peers,
		Planner:       c.planner,
		Release:       func() {},
		Failure:       c.engine.Failure,
		Fail:          c.fail,
		Explain:       c.errorContext("").explain,
		Start:         c.engine.Start,
		Follow:        c.engine.Follow,
		ReachesGPU:    c.linksReachGPU,
		ReachDevice:   c.links.ReachDevice,
		Silence:       c.settings.Suspicion(),
		Log:           c.settings.Log,
		Transactional: c.settings.Transactional,
	}
	if c.segment != nil {
		config.SharedState, config.Release = c.segment.GPUState, c.segment.Close
	}
	return config
}

// linksReachGPU reports whether the rank's adapters can use its GPU's memory in place. If it has any, it logs why they cannot.
func (c *Communicator) linksReachGPU() bool {
	if c.peers[c.rank].Transports.Bypasses() == 0 {
		return false
	}
	err := c.links.ReachesGPU()
	if err != nil {
		c.settings.Log.Info("tutti: no GPUDirect, so device memory crosses the network from pinned memory", "rank", c.rank, "reason", err)
	}
	return err == nil
}

// hasGPUPeers reports whether at least two of a host's ranks offer their device memory.
func (c *Communicator) hasGPUPeers(host []int) bool {
	offers := 0
	for _, rank := range host {
		if info, _ := gpu.DecodePeerInfo(c.peers[rank].GPU); info.Shares {
			offers++
		}
	}
	return offers > 1
}

// stopDevice frees what the rank holds on its GPU, and the host's segment once no kernel can read that.
// It reports whether a failure was still holding a CUDA stream.
func (c *Communicator) stopDevice() (heldStreams bool) {
	return c.gpu != nil && c.gpu.Close()
}

// releaseStreams releases the CUDA streams that failed operations hold.
func (c *Communicator) releaseStreams() {
	if c.gpu != nil {
		c.gpu.ReleaseStreams()
	}
}

// GPU returns what runs the communicator's operations on device memory, or nil if the rank has no GPU.
func (c *Communicator) GPU() *exec.Executor { return c.gpu }

// Launch is a faster Submit for one collective on a stream, for a caller that wants no request and no deadline, and has located
// the buffers on the rank's GPU. It reports false, and has no effect, unless the collective is valid and takes the GPU's fast path.
func (c *Communicator) Launch(op *operation.Op, stream gpu.Stream) bool {
	checked := borrowChecked(1)
	defer returnChecked(checked)
	dst, src := op.Roles(c.rank)
	onGPU := (dst == operation.Unused || op.Dst.Device != 0) && (src == operation.Unused || op.Src.Device != 0)
	return c.gpu != nil && onGPU && op.Check(c.rank, c.size, &(*checked)[0]) == nil && c.gpu.Launch(&(*checked)[0], stream)
}

// CatchUp ends the requests whose kernels have finished, which the engine would do a moment later. It returns a request that
// stands for all the collectives that Launch has queued, or nil if there were none.
func (c *Communicator) CatchUp() *Request {
	if c.gpu == nil {
		return nil
	}
	launched := c.gpu.Launched()
	c.engine.CatchUp()
	if launched == nil {
		return nil
	}
	return &Request{comm: c, ctx: context.Background(), inner: launched}
}

// AwaitReplays waits for the graphs that have been launched with this communicator's operations in them.
// It reports false if ctx ends first.
func (c *Communicator) AwaitReplays(ctx context.Context) bool {
	return c.gpu == nil || c.gpu.AwaitReplays(ctx)
}

// finishReplays is AwaitReplays for Close. A replay that Close cuts short leaves a wrong result, and so must be a failure.
func (c *Communicator) finishReplays() {
	ctx, cancel := context.WithTimeout(context.Background(), c.settings.Suspicion())
	defer cancel()
	if !c.AwaitReplays(ctx) {
		c.fail(&failure.Notice{Cause: failure.Closed, Rank: c.rank, Detail: "a graph with its operations was still running"})
	}
}

// reportLaunched gives the engine what Launch has queued, so that it keeps its place before what comes next.
func (c *Communicator) reportLaunched() {
	if c.gpu != nil {
		c.gpu.Report()
	}
}

// mustFollowReplays reports whether a call that no stream orders must wait for the graphs that have been launched.
func (c *Communicator) mustFollowReplays(ops []operation.Op) bool {
	return c.gpu != nil && c.gpu.HasGraphs() && hasCollective(ops)
}

// followReplays waits for the collectives in those graphs, of which the engine may not know yet. If ctx ends first, the communicator fails.
func (c *Communicator) followReplays(ctx context.Context) {
	if !c.gpu.AwaitReplayedCollectives(ctx) {
		c.engine.FailBehindReplay(ctx.Err())
	}
}

// submitBetweenReplays is Submit for a call that must follow replays. It returns once no later replay can overtake the call.
func (c *Communicator) submitBetweenReplays(ctx context.Context, ops []operation.Op, options *SubmitOptions) (*Request, error) {
	if options.OwnContext {
		return c.submitUnderOwnContext(ops, *options)
	}
	if err := c.checkArguments(ops, options.AllowOverlap); err != nil {
		return nil, err
	}
	if err := c.locateBuffers(ops); err != nil {
		return nil, err
	}
	c.followReplays(ctx)
	checked := borrowChecked(len(ops))
	defer returnChecked(checked)
	request, err := c.submit(ctx, ops, *checked, options)
	if request != nil {
		c.engine.CatchUp()
	}
	return request, err
}

// locateBuffers returns an error if a device buffer of some valid operations is not in the GPU's memory.
func (c *Communicator) locateBuffers(ops []operation.Op) error {
	if !onDevice(ops) {
		return nil
	}
	buffers, useGPU, err := c.deviceBuffers(ops, nil)
	if useGPU {
		err = c.gpu.CheckBuffers(buffers)
	}
	return refusedByGPU(err)
}

// submitUnderOwnContext makes a call's context before its request, so that the timeout also covers the wait for replays.
func (c *Communicator) submitUnderOwnContext(ops []operation.Op, options SubmitOptions) (*Request, error) {
	ctx, cancel := Cancellable(options.Timeout)
	options.OwnContext = false
	request, err := c.submitBetweenReplays(ctx, ops, &options)
	if request == nil {
		cancel()
		return nil, err
	}
	request.cancel = &cancel
	return request, nil
}

func hasCollective(ops []operation.Op) bool {
	return slices.ContainsFunc(ops, func(op operation.Op) bool { return !op.Kind.PointToPoint() })
}

// noteHostCollectives tells the GPU of the collectives among some valid operations on host memory.
func (c *Communicator) noteHostCollectives(ops []operation.Op) {
	for i := 0; c.gpu != nil && i < len(ops); i++ {
		if kind := ops[i].Kind; kind.MovesData() && !kind.PointToPoint() {
			c.gpu.NoteHostCollective()
		}
	}
}

// onDevice reports whether any buffer, even one that this rank ignores, is in device memory.
func onDevice(ops []operation.Op) bool {
	for i := range ops {
		if ops[i].Dst.Device|ops[i].Src.Device != 0 {
			return true
		}
	}
	return false
}

// deviceBuffers returns the buffers that this rank uses in some valid operations, and whether the operations need the GPU.
// Barriers have no buffers, so a call that has nothing else uses the GPU if there is one, and can wait for a stream.
// It puts the buffers in room if they fit there.
func (c *Communicator) deviceBuffers(ops []operation.Op, room []exec.Buffers) (buffers []exec.Buffers, useGPU bool, err error) {
	inDevice, inHost, onlyBarriers := false, false, true
	buffers = slices.Grow(room[:0], len(ops))[:len(ops)]
	for i := range ops {
		op, used := &ops[i], &buffers[i]
		dst, src := op.Roles(c.rank)
		if dst != operation.Unused {
			used.Dst = op.Dst
		}
		if src != operation.Unused {
			used.Src = op.Src
		}
		if used.Dst.Device != 0 || used.Src.Device != 0 {
			inDevice = true
		}
		// An empty host buffer goes with either kind of memory, except in a receive from any rank, which has no device path.
		if used.Dst.Device == 0 && used.Dst.Length > 0 || used.Src.Device == 0 && used.Src.Length > 0 || op.AnySource {
			inHost = true
		}
		if op.Kind != operation.Barrier {
			onlyBarriers = false
		}
	}
	switch {
	case inDevice && inHost:
		return nil, false, errors.New("one call cannot have both host and device buffers")
	case inDevice && c.gpu == nil:
		return nil, false, errors.New("this communicator has no GPU: make it with cuda.WithDevice")
	}
	return buffers, inDevice || onlyBarriers && c.gpu != nil, nil
}

// prepareForGPU gives operations their host-driven programs if they are on device memory, and reports whether they are.
func (c *Communicator) prepareForGPU(ctx context.Context, request *engine.Request, ops []operation.Op) (useGPU bool, err error) {
	if !onDevice(ops) {
		return false, nil
	}
	buffers, useGPU, err := c.deviceBuffers(ops, make([]exec.Buffers, 1))
	if err == nil && useGPU {
		err = c.gpu.Prepare(ctx, request, buffers)
	}
	return useGPU, refusedByGPU(err)
}

// enqueue queues a request on a caller's stream, and hands it to the engine. It reports whether a graph has captured the
// operations instead, in which case the request is never started.
func (c *Communicator) enqueue(
	ctx context.Context, request *engine.Request, ops []operation.Op, queueing *gpu.Queueing,
) (captured bool, err error) {
	buffers, useGPU, err := c.deviceBuffers(ops, make([]exec.Buffers, 1))
	if err != nil {
		return false, refusedByGPU(err)
	}
	if !useGPU { // no stream orders host memory, so the call itself must wait
		if c.mustFollowReplays(ops) {
			c.followReplays(ctx)
		}
		c.noteHostCollectives(ops)
		c.engine.Start(ctx, request, 0)
		<-request.Done()
		return false, nil
	}
	captured, err = c.gpu.Enqueue(ctx, queueing, request, buffers, func() { c.engine.StartOnStream(ctx, request) })
	return captured, refusedByGPU(err)
}

// refusedByGPU turns an error from the device path, if there is one, into the error for a bad argument.
func refusedByGPU(err error) error {
	if err == nil {
		return nil
	}
	return failure.Invalid("Do or Start", err)
}
